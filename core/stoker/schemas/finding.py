"""What lint reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One thing that `lint` found: where it is, what is wrong, and what to do about it."""

    rule: str
    #: A warning means that the engine does not do what a keyword says. Advice is about the
    #: quality of answers, or about rare values on which the engine and the schema differ.
    level: Literal["warning", "advice"]
    path: str
    message: str
    remedy: str
