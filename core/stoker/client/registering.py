"""What the registry answers to a schema or a prefix."""

from dataclasses import dataclass
from typing import Self

import httpx2

from stoker.client.errors import document_in


@dataclass(frozen=True, slots=True)
class Registered:
    """The version that a schema or a prefix is registered as."""

    name: str
    version: int
    digest: str
    #: Where the engine differs from the schema, and any compatibility check that was left out.
    warnings: list[str]

    @property
    def reference(self) -> str:
        """`NAME@VERSION`"""
        return f"{self.name}@{self.version}"

    @classmethod
    def _of(cls, response: httpx2.Response) -> Self:
        found = document_in(response, "digest")
        return cls(found["name"], found["version"], found["digest"], found["warnings"])
