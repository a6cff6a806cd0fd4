"""One result of `stoker doctor`."""

from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    """How serious a finding is."""

    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


class Check(NamedTuple):
    """One finding of `stoker doctor`, with its fix."""

    level: Level
    name: str
    subject: str
    #: Reads on from the subject.
    finding: str
    fix: str = ""
