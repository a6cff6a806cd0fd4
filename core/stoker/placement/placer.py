"""One model's replicas as placement sees them. The router and the simulator both drive this."""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from stoker.placement.choice import Candidate, Demand, Policy, Reason, choose
from stoker.placement.homes import find_homes, slot_of
from stoker.placement.index import DEFAULT_MAX_BLOCKS, CacheIndex
from stoker.placement.shares import Shares
from stoker.placement.speeds import Meter, Rates, fleet_speeds
from stoker.prompts.blocks import Key, depth_of, tokens_in
from stoker.wire.reports import RankLoad
from stoker.wire.usage import Usage

_SHORTLIST = 8
_SLACK_TOKENS = 128
_BY_LOAD = attrgetter("active")


@dataclass(slots=True, eq=False)
class Replica:
    name: str
    slot: int
    bit: int
    usable: bool = True
    #: Requests in flight and uncached prompt tokens waiting, from every router that we hear of.
    active: int = 0
    queued: int = 0
    #: The part of those two that this router sent.
    own_active: int = 0
    own_queued: int = 0
    #: Requests in the replica's last report that no router has told us of.
    unseen_active: int = 0
    slowness: float = 1.0
    reports_evictions: bool = False
    meter: Meter = field(default_factory=Meter)

    def add_load(self, active: int, queued: int) -> None:
        self.active += active
        self.own_active += active
        self.queued += queued
        self.own_queued += queued


@dataclass(slots=True, eq=False)
class Placement:
    replica: Replica
    reason: Reason
    #: The tokens that the index expects to be cached.
    predicted: int
    #: What this request still adds to the replica's `queued`.
    queued: int
    #: When the last of the predicted blocks had been used, for `CacheIndex.found_evicted`.
    last_use: int = 0


class Placer:
    def __init__(self, policy: Policy = Policy.PREFIX, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self.policy = policy
        self.replicas: dict[str, Replica] = {}
        self.index = CacheIndex(max_blocks)
        self.shares = Shares()
        self.rates = Rates()
        #: The share of the replicas' load that comes from routers that we do not hear of.
        self.unseen = 0.0
        self._usable: dict[int, Replica] = {}
        self._usable_bits = 0
        self._answer = 128.0
        self._reuse = 0.0
        self._reported = self._known = 0.0
        self._turns = count()
        self._prefills: list[tuple[float, int, Placement]] = []

    def add(self, name: str, capacity: int) -> Replica:
        slot = slot_of(name)
        while any(other.slot == slot for other in self.replicas.values()):
            slot += 2
        replica = self.replicas[name] = Replica(name, slot, self.index.add_replica(capacity))
        self._list_usable()
        return replica

    def remove(self, name: str) -> None:
        self.index.remove_replica(self.replicas.pop(name).bit)
        self._list_usable()

    def set_usable(self, name: str, usable: bool) -> None:
        if self.replicas[name].usable != usable:
            self.replicas[name].usable = usable
            self._list_usable()

    def place(
        self,
        key: Key | None,
        now: float,
        *,
        answer_limit: int | None = None,
        streams: bool = True,
        avoid: Collection[str] = (),
    ) -> Placement | None:
        """Choose a replica and book the request on it. Every placement must be finished."""
        while self._prefills and self._prefills[0][0] <= now:
            self.first_token(heapq.heappop(self._prefills)[2])
        usable, bits = self._usable, self._usable_bits
        if avoid:
            usable = {slot: r for slot, r in usable.items() if r.name not in avoid}
            bits = sum(replica.bit for replica in usable.values())
        if not usable:
            return None
        turn = next(self._turns)
        predicted = last_use = 0
        if key and self.policy is Policy.PREFIX:
            answer = self._answer if answer_limit is None else min(self._answer, answer_limit)
            replica, reason, predicted = self._by_prefix(key, answer, usable, bits)
            if depth := depth_of(predicted):
                last_use = self.index.last_use(replica.bit, key.blocks[depth - 1])
            self._reuse += (predicted / max(key.tokens, 1) - self._reuse) / 256
            self.index.record(replica.bit, key)
            if not avoid:
                self.shares.observe(key.path)
        else:
            replica, reason = self._without_key(list(usable.values()), turn)
        placement = Placement(replica, reason, predicted, key.tokens - predicted if key else 0, last_use)
        replica.add_load(1, placement.queued)
        if not streams and placement.queued:
            # No first token will be seen, so the clock says when its prefill is over.
            due = now + replica.queued * replica.slowness / self.rates.prefill
            heapq.heappush(self._prefills, (due, turn, placement))
        return placement

    def pin(self, name: str) -> Placement:
        """Book a request that only this replica can answer."""
        self.replicas[name].add_load(1, 0)
        return Placement(self.replicas[name], Reason.PINNED, 0, 0)

    def first_token(self, placement: Placement) -> None:
        placement.replica.add_load(0, -placement.queued)
        placement.queued = 0

    def finish(self, placement: Placement, usage: Usage | None = None) -> None:
        replica = placement.replica
        replica.add_load(-1, -placement.queued)
        placement.queued = 0
        if not replica.active and len(self._prefills) > 1024:
            self._prefills = sorted(entry for entry in self._prefills if entry[2].queued)
        if usage is None:
            return
        self._answer += (usage.answer - self._answer) / 32
        present = self.replicas.get(replica.name) is replica
        if usage.cached is not None and present and not replica.reports_evictions:
            if usage.cached + _SLACK_TOKENS < 0.75 * placement.predicted:
                self.index.found_evicted(replica.bit, placement.last_use)
            elif placement.predicted + _SLACK_TOKENS < usage.cached / 2:
                self.index.found_forgotten(replica.bit)

    def hear_of(self, name: str, key: Key) -> None:
        """Another router placed this prompt."""
        self.shares.observe(key.path)
        if replica := self.replicas.get(name):
            self.index.record(replica.bit, key)

    def set_peer_load(self, name: str, active: int, queued: int) -> None:
        """What all other routers together have in flight there."""
        if replica := self.replicas.get(name):
            replica.active = replica.own_active + active
            replica.queued = replica.own_queued + queued

    def take_report(self, name: str, load: RankLoad) -> None:
        replica = self.replicas[name]
        replica.meter.read(load)
        reported = load.num_running_reqs + load.num_waiting_reqs
        replica.unseen_active = max(reported - replica.active, 0)
        self._reported += reported
        self._known += replica.active

    def learn(self) -> None:
        """Call after each round of reports."""
        replicas = list(self.replicas.values())
        self.rates, slowness = fleet_speeds([replica.meter for replica in replicas])
        for replica, slow in zip(replicas, slowness, strict=True):
            replica.slowness = slow
        if self._reported + self._known >= 16:
            # Reports lag, so a small excess means nothing.
            self.unseen = max(0.0, 1 - 1.25 * self._known / max(self._reported, 1))
            self._reported *= 0.7
            self._known *= 0.7

    def _list_usable(self) -> None:
        listed = (self.replicas[name] for name in sorted(self.replicas))
        self._usable = {replica.slot: replica for replica in listed if replica.usable}
        self._usable_bits = sum(replica.bit for replica in self._usable.values())
        self.shares.fit(len(self._usable))

    def _without_key(self, replicas: list[Replica], turn: int) -> tuple[Replica, Reason]:
        first = turn % len(replicas)
        if self.policy is Policy.ROUND_ROBIN:
            return replicas[first], Reason.ROUND_ROBIN
        idlest = min(replicas[first:] + replicas[:first], key=_BY_LOAD)
        return idlest, Reason.LEAST_LOAD if self.policy is Policy.LEAST_LOAD else Reason.UNKEYED

    def _by_prefix(
        self, key: Key, answer: float, usable: Mapping[int, Replica], bits: int
    ) -> tuple[Replica, Reason, int]:
        path = key.path
        homes = find_homes(path, self.shares.along(path), list(usable))
        matches = self.index.match(key, bits)
        shared_tokens = _tokens_on_path(key, homes.shared)
        shared_homes = set(homes.order[: homes.spread])
        own_homes = set(homes.order[: homes.count])

        def held_by(replica: Replica) -> int:
            for tokens, holders in matches:
                if holders & replica.bit:
                    return tokens
            return 0

        candidates = [
            Candidate(
                replica.name,
                max(held_by(replica), shared_tokens if replica.slot in shared_homes else 0),
                replica.slot in own_homes,
                replica.active + (replica.unseen_active if self.unseen else 0),
                replica.queued,
                replica.slowness,
                self.index.victim_age(replica.bit, key.tokens - held_by(replica)),
            )
            for replica in _shortlist(homes.order, usable, matches[0][1])
        ]
        best, reason = choose(candidates, Demand(key.tokens, answer), self.rates, self.unseen, self._reuse)
        replica = self.replicas[best.name]
        return replica, reason, held_by(replica)


def _tokens_on_path(key: Key, hashes: int) -> int:
    opening = key.opening
    if opening is None or hashes <= opening.depth:
        return tokens_in(hashes)
    return max(opening.tokens, tokens_in(hashes - 1))


def _shortlist(order: list[int], usable: Mapping[int, Replica], best_holders: int) -> list[Replica]:
    """In a large fleet, only the first in hash order, the best holders and the idlest can win."""
    if len(order) <= 3 * _SHORTLIST:
        return [usable[slot] for slot in order]
    by_load = sorted(map(usable.__getitem__, order), key=_BY_LOAD)
    holders = (replica for replica in by_load if replica.bit & best_holders)
    first = map(usable.__getitem__, order[:_SHORTLIST])
    return [*dict.fromkeys((*first, *islice(holders, _SHORTLIST), *by_load[:_SHORTLIST]))]
