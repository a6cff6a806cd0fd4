"""The kinds of thing that the registry stores, and its compatibility modes."""

from enum import StrEnum


class Mode(StrEnum):
    """How a new version must relate to the one before it."""

    BACKWARD = "backward"  # what was valid stays valid
    FORWARD = "forward"  # what is valid now was valid before
    FULL = "full"
    NONE = "none"


class Kind(StrEnum):
    """What a stored text is: a JSON Schema, a regex, an EBNF grammar or a prompt prefix."""

    JSON = "json"
    REGEX = "regex"
    EBNF = "ebnf"
    PREFIX = "prefix"
