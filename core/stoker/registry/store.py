"""What a registry needs of the place where it is kept."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from stoker.registry.records import RegistryError


class Changes(NamedTuple):
    """The stored records that have changed, by key."""

    records: dict[str, bytes]
    #: True when this is everything. What the reader holds beyond it, the store has lost.
    is_whole: bool


class Store(Protocol):
    """Redis or a folder. Its methods raise `UnavailableError`."""

    async def changes(self, whole: bool) -> Changes:
        """What has changed since the last call."""

    async def swap(self, records: Mapping[str, tuple[bytes, bytes]], restoring: bool) -> bool:
        """Replace each old value (empty for none) by its new one, if all the old ones still hold.
        Only `restoring` may write while readers are still putting back what was lost.
        """

    async def close(self) -> None: ...


class UnavailableError(RegistryError):
    """The store cannot be read or written now."""

    def __init__(self, message: str) -> None:
        super().__init__(503, "registry_unavailable", message)
