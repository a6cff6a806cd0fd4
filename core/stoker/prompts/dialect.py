"""The ways in which SGLang's version and flags change the prompt that a request becomes."""

import re
from enum import Enum
from typing import NamedTuple

from stoker.wire.reports import ServerInfo


class Release(Enum):
    """Each release that renders differently from the one before it."""

    V0_5_22 = (0, 5, 22)
    V0_5_23 = (0, 5, 23)
    V1_0_1 = (1, 0, 1)

    def __str__(self) -> str:
        return ".".join(map(str, self.value))

    @classmethod
    def of(cls, version: str) -> "Release":
        """A build from source has no usable number, and counts as the newest."""
        number = version_number(version)
        if number is None or number >= (1, 0, 0):
            return cls.V1_0_1
        return cls.V0_5_23 if number >= cls.V0_5_23.value else cls.V0_5_22


def version_number(version: str) -> tuple[int, ...] | None:
    """(0, 5, 23) for "v0.5.23.post1"."""
    found = re.match(r"v?(\d{1,6})\.(\d{1,6})\.(\d{1,6})", version)
    number = tuple(map(int, found.groups())) if found else ()
    return number if any(number) else None


class Dialect(NamedTuple):
    """How one worker renders requests. Workers with equal dialects and files make equal prompts."""

    release: Release = Release.V0_5_23
    reasoning_parser: str | None = None
    #: Some parsers make the engine render chats with the model's own code, not its template.
    renders_in_code: bool = False
    #: Whether the model takes pictures or sound. None leaves that to the model's files.
    multimodal: bool | None = None
    #: Which of a model's named templates is used. By default it is the first.
    template_name: str | None = None

    @classmethod
    def of(cls, info: ServerInfo) -> "Dialect":
        return cls(
            Release.of(info.version),
            info.reasoning_parser,
            info.tool_call_parser in ("deepseekv32", "deepseekv4", "deepseekv41", "kimi_k3"),
            info.enable_multimodal,
            info.hf_chat_template_name,
        )

    @property
    def is_v1(self) -> bool:
        return self.release is Release.V1_0_1
