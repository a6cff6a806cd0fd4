"""Which adapters to load and unload on one model's engines. Nothing here does I/O.

Every slot is worth filling, since each copy gives the router another choice. Copies are handed out
by their worth: first one for each adapter, then up to each one's minimum, and then to whichever
adapter has the most traffic for each of its copies.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.adapters.records import Adapter, Withdrawal

#: A copy gives way only to one with this many times its traffic, and this many open requests more.
#: Less follows traffic more closely, and each move stalls an engine and loses cached prefixes.
_MARGIN, _LEAST_GAIN = 2.0, 0.05
_FIRST, _MINIMUM, _TRAFFIC = 2, 1, 0


@dataclass(frozen=True, slots=True)
class EngineState:
    """What one engine holds."""

    name: str
    slots: int
    #: Paths by name, with the adapters that were loaded by hand.
    loaded: Mapping[str, str] = field(default_factory=dict)
    #: Adapters that it has lately refused to load or unload.
    refused: Set[str] = frozenset()
    #: It is still taking earlier steps, and `loaded` is what they will lead to.
    is_busy: bool = False
    #: Its readiness gate is closed, so its copies serve nobody yet.
    is_gated: bool = False


class Step(NamedTuple):
    """One load or unload. An engine takes its steps in order."""

    engine: str
    loads: bool
    name: str
    path: str
    reason: str


class _Worth(NamedTuple):
    rank: int
    traffic: float

    def outweighs(self, other: "_Worth") -> bool:
        if self.rank == other.rank == _TRAFFIC:
            return self.traffic > _MARGIN * other.traffic + _LEAST_GAIN
        return self.rank > other.rank


def plan_adapters(
    adapters: Sequence[Adapter],
    engines: Sequence[EngineState],
    traffic: Mapping[str, float],
    retired: Set[Withdrawal] = frozenset(),
) -> list[Step]:
    """`traffic` is open requests by adapter. What is neither declared nor retired is left alone."""
    draft = _Draft(adapters, engines, traffic)
    draft.unload_unwanted(retired)
    waiting = [draft.claim_of(adapter) for adapter in adapters]
    heapq.heapify(waiting)
    while waiting:
        adapter = draft.adapters[heapq.heappop(waiting)[-1]]
        if draft.add_copy(adapter):
            heapq.heappush(waiting, draft.claim_of(adapter))
    return draft.steps


class _Draft:
    """The engines as they will be after the steps so far."""

    def __init__(
        self,
        adapters: Sequence[Adapter],
        engines: Sequence[EngineState],
        traffic: Mapping[str, float],
    ) -> None:
        self.steps: list[Step] = []
        self.adapters = {adapter.name: adapter for adapter in adapters}
        self._traffic = traffic
        self._free = sorted((e for e in engines if not e.is_busy), key=lambda e: e.name)
        self._loaded = {engine.name: dict(engine.loaded) for engine in engines}
        self._holders = {
            a.name: {e.name for e in engines if e.loaded.get(a.name) == a.path} for a in adapters
        }
        serving = {engine.name for engine in self._free if not engine.is_gated}
        self._serving = {name: holders & serving for name, holders in self._holders.items()}

    def unload_unwanted(self, retired: Set[Withdrawal]) -> None:
        for engine in self._free:
            for name, path in sorted(engine.loaded.items()):
                adapter = self.adapters.get(name)
                if name in engine.refused:
                    continue
                if adapter is None:
                    if Withdrawal(name, path) in retired:
                        self._unload(engine, name, "it is no longer declared")
                elif path != adapter.path:
                    self._unload(engine, name, "it is declared with another source")
                elif len(self._holders[name]) > adapter.max_replicas and self._can_go(engine, name):
                    self._unload(engine, name, "it is on more replicas than it may be")

    def claim_of(self, adapter: Adapter) -> tuple[int, float, int, str]:
        """Sorts the adapter that most needs another copy first."""
        copies = len(self._holders[adapter.name])
        rank, traffic = self._worth(adapter, copies + 1)
        return -rank, -traffic, copies, adapter.name

    def add_copy(self, adapter: Adapter) -> bool:
        name, copies = adapter.name, len(self._holders[adapter.name])
        if copies >= adapter.max_replicas:
            return False
        worth = self._worth(adapter, copies + 1)
        able = [e for e in self._free if name not in self._loaded[e.name] and name not in e.refused]
        if roomy := [engine for engine in able if len(self._loaded[engine.name]) < engine.slots]:
            engine = min(roomy, key=self._burden)
        elif weaker := [each for each in self._spare_copies(able) if worth.outweighs(each[0])]:
            _, engine, other = min(weaker, key=lambda each: (each[0], self._burden(each[1])))
            self._unload(engine, other, f"{name} needs its slot more")
        else:
            return False
        self._loaded[engine.name][name] = adapter.path
        self._holders[name].add(engine.name)
        reason = f"copy {copies + 1}, for {self._traffic.get(name, 0):.1f} open requests"
        self.steps.append(Step(engine.name, True, name, adapter.path, reason))
        return True

    def _worth(self, adapter: Adapter, copy: int) -> _Worth:
        rank = _FIRST if copy == 1 else _MINIMUM if copy <= adapter.min_replicas else _TRAFFIC
        return _Worth(rank, self._traffic.get(adapter.name, 0) / copy)

    def _burden(self, engine: EngineState) -> tuple[float, int, int]:
        """Its traffic, then its adapters that have no other copy, which can never make room."""
        copies = {n: len(self._holders.get(n, ())) or 1 for n in self._loaded[engine.name]}
        traffic = sum(self._traffic.get(name, 0) / count for name, count in copies.items())
        return traffic, list(copies.values()).count(1), len(copies)

    def _spare_copies(
        self, engines: Sequence[EngineState]
    ) -> Iterator[tuple[_Worth, EngineState, str]]:
        for engine in engines:
            for name in sorted(self._loaded[engine.name].keys() & engine.loaded.keys()):
                is_own = engine.name in self._holders.get(name, ())
                if is_own and name not in engine.refused and self._can_go(engine, name):
                    yield self._worth(self.adapters[name], len(self._holders[name])), engine, name

    def _can_go(self, engine: EngineState, name: str) -> bool:
        """Only while another copy is serving now. One that is planned or gated is not enough."""
        return bool(self._serving[name] - {engine.name})

    def _unload(self, engine: EngineState, name: str, reason: str) -> None:
        path = self._loaded[engine.name].pop(name)
        for holders in (self._holders, self._serving):
            holders.get(name, set()).discard(engine.name)
        self.steps.append(Step(engine.name, False, name, path, reason))
