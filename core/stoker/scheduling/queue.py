"""Weighted deficit round robin between tenants, in strict classes of priority."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Generic, NamedTuple, TypeVar

from stoker.prompts.blocks import Key

T = TypeVar("T")

_QUANTUM_TOKENS = 256
#: How far into a tenant's line to look for a warm prefix, and how often one may be passed over.
LOOKAHEAD = 32
_MOST_SCANNED = 2048


class Party(NamedTuple):
    """A tenant, as the queue sees it."""

    id: str
    weight: float = 1.0
    priority: int = 0


@dataclass(slots=True, eq=False)
class Waiter(Generic[T]):
    party: Party
    key: Key | None
    #: Of memory, while it waits.
    bytes: int
    since: float
    item: T
    width: int = 1
    #: The bit of the one replica that can answer it, if there is such a one.
    only: int = 0
    passed_over: int = 0


@dataclass(slots=True, eq=False)
class Line(Generic[T]):
    """One tenant's waiters. It outlives them while it is in debt, or a tenant that sends one huge
    prompt at a time would never pay.
    """

    party: Party
    waiters: OrderedDict[Waiter[T], None] = field(default_factory=OrderedDict)
    bytes: int = 0
    #: Tokens that it may still have in this round. Negative is debt.
    deficit: float = 0.0

    @property
    def excess(self) -> float:
        return self.bytes / self.party.weight

    def ready(self, closed: int) -> Iterator[Waiter[T]]:
        """Those near its head that need none of the `closed` replicas."""
        near = islice(self.waiters, _MOST_SCANNED)
        return islice((waiter for waiter in near if not waiter.only & closed), LOOKAHEAD)

    def warmest(self, closed: int, regret: Callable[[Waiter[T]], int]) -> Waiter[T]:
        """The first that would lose the fewest cached tokens by going now."""
        best, least = next(self.ready(closed)), math.inf
        if best.passed_over >= LOOKAHEAD:
            return best
        for waiter in self.ready(closed):
            if (lost := regret(waiter)) < least:
                best, least = waiter, lost
            if not least:
                break
        for waiter in takewhile(lambda waiter: waiter is not best, self.waiters):
            waiter.passed_over += 1
        return best


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self.bytes = 0
        self.count = 0
        #: In the order of their turns.
        self._lines: OrderedDict[Party, Line[T]] = OrderedDict()

    def __len__(self) -> int:
        return self.count

    def lines(self) -> Iterator[Line[T]]:
        return (line for line in self._lines.values() if line.waiters)

    def add(self, waiter: Waiter[T]) -> None:
        if (line := self._lines.get(waiter.party)) is None:
            line = self._lines[waiter.party] = Line(waiter.party)
        line.waiters[waiter] = None
        line.bytes += waiter.bytes
        self.bytes += waiter.bytes
        self.count += 1

    def discard(self, waiter: Waiter[T]) -> None:
        line = self._lines.get(waiter.party)
        if line is None or waiter not in line.waiters:
            return
        del line.waiters[waiter]
        line.bytes -= waiter.bytes
        self.bytes -= waiter.bytes
        self.count -= 1
        if not self.count:
            self._lines.clear()
        elif not line.waiters and line.deficit >= 0:
            del self._lines[line.party]

    def take(self, waiter: Waiter[T], tokens: float) -> None:
        line = self._lines[waiter.party]
        line.deficit -= tokens
        if line.deficit <= 0:
            self._lines.move_to_end(line.party)
        self.discard(waiter)

    def contenders(self, closed: int) -> list[Line[T]]:
        """The lines of the highest class that has a waiter ready, in the order of their turns."""
        lines = [line for line in self.lines() if any(line.ready(closed))]
        top = max((line.party.priority for line in lines), default=0)
        return [line for line in lines if line.party.priority == top]

    def next_line(self, closed: int) -> Line[T] | None:
        lines = self.contenders(closed)
        if lines and all(line.deficit <= 0 for line in lines):
            # Rounds in which nobody could afford anything are played all at once.
            rounds = min(-line.deficit // _quantum(line) + 1 for line in lines)
            for line in list(self._lines.values()):
                if line.party.priority >= lines[0].party.priority:
                    quantum = _quantum(line)
                    line.deficit = min(line.deficit + rounds * quantum, quantum)
                    if not line.waiters and line.deficit >= 0:
                        del self._lines[line.party]
        return max(lines, key=lambda line: line.deficit > 0, default=None)

    def older_than(self, limit: float) -> list[Waiter[T]]:
        return [
            waiter
            for line in self.lines()
            for waiter in takewhile(lambda waiter: waiter.since <= limit, line.waiters)
        ]


def _quantum(line: Line[T]) -> float:
    return _QUANTUM_TOKENS * line.party.weight
