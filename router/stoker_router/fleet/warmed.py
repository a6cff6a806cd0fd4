"""Word that a replica is warm can come before the router has met it."""

from collections import deque

from stoker.gossip import Warmed

_KEPT_SECONDS = 15


class RecentlyWarmed:
    """The operator's latest reports, kept for replicas that join a moment later."""

    def __init__(self) -> None:
        self._heard: deque[tuple[float, Warmed]] = deque(maxlen=20_000)

    def add(self, warmed: Warmed, now: float) -> None:
        while self._heard and now - self._heard[0][0] > _KEPT_SECONDS:
            self._heard.popleft()
        self._heard.append((now, warmed))

    def of(self, replica: str, now: float) -> list[Warmed]:
        recent = (warmed for at, warmed in self._heard if now - at <= _KEPT_SECONDS)
        return [warmed for warmed in recent if warmed.replica == replica]
