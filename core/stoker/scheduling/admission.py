"""One model's door: requests wait here while no replica has room."""

import math
from typing import Generic, TypeVar

from stoker.scheduling.bookings import Replica
from stoker.scheduling.placer import EVERY_REPLICA, Placer
from stoker.scheduling.queue import FairQueue, Party, Waiter

T = TypeVar("T")

#: Seconds of prefill that may wait in an engine: of a lone or light tenant, and of any other.
_LOOSE_BACKLOG, _TIGHT_BACKLOG = 2.0, 0.02
#: A replica that is about to run dry gets a few requests together, since each batch costs a pass.
#: Longer batches give more throughput, and keep a light tenant waiting longer.
_BATCH_REQUESTS, _BATCH_BACKLOG = 4, 0.14
#: A batch need only outlast the others by this. Replicas then take turns at being free.
_STAGGER = 0.08
#: A tenant is light below this part of its fair share of the open requests, and this debt.
_LIGHT_SHARE, _LIGHT_DEBT = 0.75, 16_384
#: Slots are kept for light tenants until a single one has been alone for this long.
_COMPANY_SECONDS = 300
#: Prefill that is done twice stalls others too, so a light tenant must save this many times it.
_PRICE_OF_A_MISS = 3
_LEAST_CHARGE, _TRIFLING_TOKENS = 16, 128


class Gate(Generic[T]):
    def __init__(self, placer: Placer) -> None:
        self.queue: FairQueue[T] = FairQueue()
        #: Sequences that have been let in and are still open.
        self.inside: dict[Party, int] = {}
        self.open = 0
        self._weights = 0.0
        #: How many share these replicas, this one included.
        self.routers = 1
        self._placer = placer
        self._last_party: Party | None = None
        self._company_until = -math.inf
        #: For each replica that is being given a batch, the open requests that complete it.
        self._batches: dict[Replica, int] = {}

    def lets_through(self, party: Party, now: float, only: int = 0) -> bool:
        """Call on each arrival. If it says no, add a waiter to the queue."""
        if party != self._last_party:
            if self._last_party:
                self._company_until = now + _COMPANY_SECONDS
            self._last_party = party
        self._placer.is_contested = now < self._company_until
        if self.queue.count:
            return False
        serving = self._placer.serving
        if only:
            serving = [replica for replica in serving if replica.bit == only]
        for replica in serving:  # the usual case, at a fraction of the cost
            taken = replica.active + replica.unseen_active + replica.batched
            if not replica.queued and 2 * taken < replica.slots:
                return True
        self._placer.advance(now)
        for replica in serving:
            if self._has_slot(replica, now < self._company_until) and self._is_due(replica, now):
                return True
        return not serving  # placement will say that there is none

    def keeps_spare_from(self, party: Party, now: float) -> bool:
        return now < self._company_until and not self._is_light(party)

    def enter(self, party: Party, width: int = 1) -> None:
        if not (before := self.inside.get(party, 0)):
            self._weights += party.weight
        self.inside[party] = before + width
        self.open += width

    def leave(self, party: Party, width: int = 1) -> None:
        if left := self.inside.pop(party) - width:
            self.inside[party] = left
        else:
            self._weights = self._weights - party.weight if self.inside else 0.0
        self.open -= width

    def release(self, now: float) -> tuple[Waiter[T], int] | None:
        """Take the next waiter that there is room for, with the replicas to place it among.
        Place it before asking again.
        """
        if not self.queue:
            self._batches.clear()
            return None
        placer = self._placer
        placer.advance(now)
        serving = sum(replica.bit for replica in placer.serving)
        room, line = self._room(now), None
        closed = serving & ~room
        if room or not serving:
            line = self.queue.next_line(closed)
        if line is None and (able := self._able(now)):
            # A light tenant goes to the replica that can start on it first.
            room, closed = min(able)[1], serving & ~sum(bit for _, bit in able)
            solvent = (
                each for each in self.queue.contenders(closed) if each.deficit > -_LIGHT_DEBT
            )
            line = next((each for each in solvent if self._is_light(each.party)), None)
        if line is None:
            return None
        waiter = line.warmest(closed, lambda waiter: placer.loss_among(waiter.key, room))
        self.queue.take(waiter, max(placer.work_of(waiter.key, waiter.width), _LEAST_CHARGE))
        return waiter, EVERY_REPLICA if self._is_better_off_elsewhere(waiter, room, now) else room

    def _is_better_off_elsewhere(self, waiter: Waiter[T], room: int, now: float) -> bool:
        """Whether its prefix is worth the wait at a replica that has no room."""
        placer = self._placer
        lost = placer.loss_among(waiter.key, room)
        if waiter.key is None or lost <= _TRIFLING_TOKENS:
            return False
        if not self._is_light(waiter.party):
            return True
        there, here = (
            min(placer.backlog(replica, now) for replica in placer.serving if replica.bit & bits)
            for bits in (placer.holders_of(waiter.key), room)
        )
        return there - here < _PRICE_OF_A_MISS * lost / placer.conditions.rates.prefill

    def _room(self, now: float) -> int:
        """The replicas that any tenant may be sent to, as bits."""
        room, placer = 0, self._placer
        backlogs = {replica: placer.backlog(replica, now) for replica in placer.serving}
        others = (seconds for r, seconds in backlogs.items() if r not in self._batches)
        enough = min(max(others, default=0) + _STAGGER, _BATCH_BACKLOG)
        for replica, backlog in backlogs.items():
            limit = self._batches.pop(replica, 0)
            if not self._has_slot(replica, keeps_spare=now < self._company_until):
                continue
            if replica.own_active < limit and backlog < enough:
                self._batches[replica] = limit
            elif self._is_due(replica, now):
                self._batches[replica] = replica.own_active + _BATCH_REQUESTS
            else:
                continue
            room |= replica.bit
        return room

    def _able(self, now: float) -> list[tuple[float, int]]:
        """The replicas that a light tenant may be sent to: each one's backlog and bit."""
        placer = self._placer
        free = ((placer.backlog(r, now), r.bit) for r in placer.serving if self._has_slot(r))
        return [(backlog, bit) for backlog, bit in free if backlog < _LOOSE_BACKLOG]

    def _is_light(self, party: Party) -> bool:
        own = self.inside.get(party, 0)
        weights = self._weights + (0 if own else party.weight)
        return own < _LIGHT_SHARE * self.open * party.weight / weights

    def _has_slot(self, replica: Replica, keeps_spare: bool = False) -> bool:
        active = replica.active + (replica.unseen_active if self._placer.conditions.unseen else 0)
        if self.routers > 1:  # it hears late of the room that others make, so it keeps its share
            active = min(active, replica.own_active * self.routers)
        return active + replica.batched < replica.slots - (
            replica.spare_slots if keeps_spare else 0
        )

    def _is_due(self, replica: Replica, now: float) -> bool:
        """Whether it is time to send it more to prefill."""
        if self.routers > 1 and not replica.own_queued:
            return True
        limit = _TIGHT_BACKLOG if now < self._company_until else _LOOSE_BACKLOG
        return self._placer.backlog(replica, now) < limit
