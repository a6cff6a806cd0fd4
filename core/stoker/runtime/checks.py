"""One result of `stoker doctor`."""

from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


class Check(NamedTuple):
    level: Level
    name: str
    subject: str
    #: Reads on from the subject.
    finding: str
    fix: str = ""
