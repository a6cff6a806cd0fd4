"""One model's replicas as placement sees them. The router and the simulator both drive this."""

import heapq
from collections.abc import Collection, Mapping
from itertools import count
from operator import attrgetter

from stoker.prompts.blocks import Key, depth_of, tokens_in
from stoker.scheduling.bookings import Placement, Replica
from stoker.scheduling.choice import Candidate, Conditions, Policy, Reason, choose
from stoker.scheduling.homes import find_homes, slot_of
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS, CacheIndex
from stoker.scheduling.popularity import Shares
from stoker.scheduling.speeds import UNLIMITED, fleet_speeds, slots_in_memory
from stoker.wire.reports import RankLoad
from stoker.wire.usage import Usage

EVERY_REPLICA = -1
_SHORTLIST = 8
_SLACK_TOKENS = 128
_OVERDUE_AFTER, _OVERDUE_SLACK_SECONDS = 2, 0.25
_BY_LOAD = attrgetter("sequences")


class Placer:
    def __init__(
        self, policy: Policy = Policy.PREFIX, max_blocks: int = DEFAULT_MAX_BLOCKS
    ) -> None:
        self.policy = policy
        self.replicas: dict[str, Replica] = {}
        self.index = CacheIndex(max_blocks)
        self.shares = Shares()
        self.conditions = Conditions()
        #: Whether several tenants share the replicas. For one alone, a guess at what memory allows
        #: costs more in cache hits than it saves.
        self.is_contested = False
        self._usable: dict[int, Replica] = {}
        self._usable_bits = self._all_bits = 0
        self._answer = 128.0
        self._reuse = 0.0
        self._reported = self._known = 0.0
        self._turns = count()
        self._prefills: list[tuple[float, int, Placement]] = []

    @property
    def serving(self) -> Collection[Replica]:
        return self._usable.values()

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
        width: int = 1,
        avoid: Collection[str] = (),
        among: int = EVERY_REPLICA,
        keeps_spare: bool = False,
    ) -> Placement | None:
        """Choose a replica and book the request on it. Every placement must be finished.

        `among` has the bits of the replicas to keep to, unless they are all to be avoided.
        """
        self.advance(now)
        usable, bits = self._usable, self._usable_bits
        if avoid:
            usable = {slot: r for slot, r in usable.items() if r.name not in avoid}
            bits = sum(replica.bit for replica in usable.values())
        if not usable:
            return None
        among = among & bits or bits
        turn = next(self._turns)
        predicted = last_use = most_held = stranded = 0
        opens = False
        if key and self.policy is Policy.PREFIX:
            answer = self._answer if answer_limit is None else min(self._answer, answer_limit)
            path = key.path()
            replica, reason, predicted, most_held = self._by_prefix(
                key, path, answer, usable, bits, among, keeps_spare
            )
            if idle := self._all_bits ^ bits:
                stranded = self.index.match(key, idle)[0][0]
            if depth := depth_of(predicted):
                last_use = self.index.last_use(replica.bit, key.blocks[depth - 1])
            self._reuse += (predicted / max(key.tokens, 1) - self._reuse) / 256
            self.index.record(replica.bit, key)
            opens = not avoid and self.shares.observe(path, key.tokens)
        else:
            replica, reason = self._without_key([r for r in usable.values() if r.bit & among], turn)
        queued = key.tokens - predicted if key else 0
        placement = Placement(
            replica, reason, predicted, queued, last_use, opens, most_held, stranded, streams
        )
        if not replica.queued:  # its prefill begins when the decode step under way has ended
            rates = self.conditions.rates
            replica.moved_at = now + (rates.base + rates.step * replica.active) * replica.slowness
        replica.add_load(1, placement.queued)
        if now <= replica.moved_at:
            replica.under_way = replica.queued
        if width > 1:
            placement.width = width
            replica.batched += width - 1
        if placement.queued:
            seconds = replica.queued * replica.slowness / self.conditions.rates.prefill
            if streams:
                seconds = _OVERDUE_AFTER * seconds + _OVERDUE_SLACK_SECONDS
            heapq.heappush(self._prefills, (now + seconds, turn, placement))
        return placement

    def advance(self, now: float) -> None:
        while self._prefills and self._prefills[0][0] <= now:
            due, _, placement = heapq.heappop(self._prefills)
            if placement.streams:
                placement.is_overdue = True
                placement.replica.overdue += placement.queued
            else:  # no first token will be seen, so the clock says when its prefill is over
                self.first_token(placement, due)

    def backlog(self, replica: Replica, now: float) -> float:
        """The seconds of prefill that it still has to do."""
        pace = replica.slowness / self.conditions.rates.prefill
        if replica.is_queueing:
            return replica.queued * pace
        # What is overdue while the engine has no queue waits for something else, like a grammar.
        done = min(max(now - replica.moved_at, 0), replica.under_way * pace)
        return max((replica.queued - replica.overdue) * pace - done, 0)

    def loss_among(self, key: Key | None, bits: int) -> int:
        """The cached tokens that a request would lose by keeping to these replicas."""
        if key is None or not bits or bits == self._usable_bits:
            return 0
        matches = self.index.match(key, self._usable_bits)
        return matches[0][0] - next(held for held, group in matches if group & bits)

    def holders_of(self, key: Key) -> int:
        """The replicas that hold the most of a prompt, as bits."""
        return self.index.match(key, self._usable_bits)[0][1]

    def work_of(self, key: Key | None, width: int) -> float:
        """The tokens that a request is expected to compute: the uncached ones, and answers."""
        if key is None or not self._usable_bits:
            return width * self._answer
        return key.tokens - self.index.match(key, self._usable_bits)[0][0] + width * self._answer

    def pin(self, name: str) -> Placement:
        """Book a request that only this replica can answer."""
        self.replicas[name].add_load(1, 0)
        return Placement(self.replicas[name], Reason.PINNED, 0, 0)

    def first_token(self, placement: Placement, now: float) -> None:
        if placement.queued:
            self._unqueue(placement)
            placement.replica.moved_at, placement.replica.under_way = now, placement.replica.queued

    def _unqueue(self, placement: Placement) -> None:
        placement.replica.add_load(0, -placement.queued)
        if placement.is_overdue:
            placement.replica.overdue -= placement.queued
        placement.queued = 0

    def finish(self, placement: Placement, usage: Usage | None = None) -> None:
        replica = placement.replica
        replica.add_load(-1, 0)
        replica.batched -= placement.width - 1
        if placement.queued:
            self._unqueue(placement)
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
        self.shares.observe(key.path(), key.tokens)
        if replica := self.replicas.get(name):
            self.index.record(replica.bit, key)

    def set_peer_load(self, name: str, active: int, queued: int, now: float) -> None:
        """What all other routers together have in flight there."""
        if replica := self.replicas.get(name):
            if not replica.queued or replica.own_queued + queued < replica.queued:
                replica.moved_at, replica.under_way = now, replica.own_queued + queued
            replica.active = replica.own_active + active
            replica.queued = replica.own_queued + queued

    def take_report(self, name: str, load: RankLoad, unread: int = 0) -> None:
        """`unread` counts the streams whose clients are behind. The engine may be done."""
        replica = self.replicas[name]
        replica.meter.read(load)
        replica.reports_with_queue = replica.reports_with_queue + 1 if load.num_waiting_reqs else 0
        replica.slots = load.max_running_requests or UNLIMITED
        if self.is_contested:
            replica.slots = min(replica.slots, slots_in_memory(load, replica.is_queueing))
        reported = load.num_running_reqs + load.num_waiting_reqs
        replica.slots += min(unread, max(replica.sequences - reported, 0))
        replica.unseen_active = max(reported - replica.sequences, 0)
        self._reported += reported
        self._known += replica.sequences

    def learn(self) -> None:
        """Call after each round of reports."""
        replicas = list(self.replicas.values())
        unseen = self.conditions.unseen
        rates, slowness = fleet_speeds([replica.meter for replica in replicas])
        for replica, slow in zip(replicas, slowness, strict=True):
            replica.slowness = slow
        if self._reported + self._known >= 16:
            # Reports lag, so a small excess means nothing.
            unseen = max(0.0, 1 - 1.25 * self._known / max(self._reported, 1))
            self._reported *= 0.7
            self._known *= 0.7
        self.conditions = Conditions(rates, unseen, self._reuse)
        self.index.measure_horizon()

    def _list_usable(self) -> None:
        listed = (self.replicas[name] for name in sorted(self.replicas))
        self._usable = {replica.slot: replica for replica in listed if replica.usable}
        self._usable_bits = sum(replica.bit for replica in self._usable.values())
        self._all_bits = sum(replica.bit for replica in self.replicas.values())
        self.shares.fit(len(self._usable))

    def _without_key(self, replicas: list[Replica], turn: int) -> tuple[Replica, Reason]:
        first = turn % len(replicas)
        if self.policy is Policy.ROUND_ROBIN:
            return replicas[first], Reason.ROUND_ROBIN
        idlest = min(replicas[first:] + replicas[:first], key=_BY_LOAD)
        return idlest, Reason.LEAST_LOAD if self.policy is Policy.LEAST_LOAD else Reason.UNKEYED

    def _by_prefix(
        self,
        key: Key,
        path: list[int],
        answer: float,
        usable: Mapping[int, Replica],
        bits: int,
        among: int,
        keeps_spare: bool,
    ) -> tuple[Replica, Reason, int, int]:
        order, home_count, shared, spread = find_homes(path, self.shares.along(path), usable)
        tiers = matches = self.index.match(key, bits)
        if shared and spread > 1:
            holders = bits if spread == len(order) else sum(usable[s].bit for s in order[:spread])
            tiers = _credited(matches, _tokens_on_path(key, shared), holders)
        if among != bits:
            tiers = [(cached, group & among) for cached, group in tiers if group & among]
        homes = order[:home_count]
        unseen, pressure = self.conditions.unseen, self.index.pressure

        def members(cached: int, group: int) -> list[Candidate]:
            return [
                Candidate(
                    replica.name,
                    replica.slot in homes,
                    replica.active + replica.batched + (replica.unseen_active if unseen else 0),
                    replica.queued,
                    replica.slowness,
                    pressure(replica.bit, key.tokens - cached),
                    replica.slots - replica.spare_slots if keeps_spare else replica.slots,
                )
                for replica in _shortlist(order, usable, group)
            ]

        name, reason = choose(tiers, members, key.tokens, answer, self.conditions)
        replica = self.replicas[name]
        held_there = next(held for held, group in matches if group & replica.bit)
        return replica, reason, held_there, matches[0][0]


def _credited(matches: list[tuple[int, int]], tokens: int, homes: int) -> list[tuple[int, int]]:
    """A prefix counts as cached on all its homes. Otherwise an idle fleet would pile every chat
    onto the first replica that saw the system prompt.
    """
    tiers: dict[int, int] = {}
    for held, group in matches:
        for cached, part in ((max(held, tokens), group & homes), (held, group & ~homes)):
            if part:
                tiers[cached] = tiers.get(cached, 0) | part
    return sorted(tiers.items(), reverse=True)


def _tokens_on_path(key: Key, hashes: int) -> int:
    opening = key.opening
    if opening is None or hashes <= opening.depth:
        return tokens_in(hashes)
    return max(opening.tokens, tokens_in(hashes - 1))


def _shortlist(order: list[int], usable: Mapping[int, Replica], group: int) -> list[Replica]:
    """Of a large group, only the first in hash order and the idlest are worth a closer look."""
    members = [replica for slot in order if (replica := usable[slot]).bit & group]
    if len(members) <= 2 * _SHORTLIST:
        return members
    return members[:_SHORTLIST] + sorted(members[_SHORTLIST:], key=_BY_LOAD)[:_SHORTLIST]
