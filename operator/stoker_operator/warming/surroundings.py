"""What one engine's warming needs from outside itself."""

from collections.abc import Collection, Sequence
from typing import Protocol

from stoker.gossip import Warmed
from stoker.hot.items import Heat, Item
from stoker.wire.reports import ServerInfo
from stoker_operator.warming.progress import Progress
from stoker_operator.warming.trials import Trials


class Listener:
    """Hears how warming goes. This one does nothing about it."""

    def settled(self, name: str, progress: Progress, seconds: float) -> None:
        """After a start or a flush."""

    def compiled(self, model: str, seconds: float) -> None:
        """For each grammar on each replica."""


class Surroundings(Protocol):
    trials: Trials
    listener: Listener

    def replicas_of(self, model: str) -> Collection[str]: ...

    async def learned(self, info: ServerInfo) -> Sequence[tuple[Item, Heat]]: ...

    async def announce(self, warmed: Warmed) -> None: ...
