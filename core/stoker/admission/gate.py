"""One model's door: requests wait here while no replica has room."""

import math
from collections import Counter
from typing import Generic, TypeVar

from stoker.admission.queue import FairQueue, Party, Waiter
from stoker.placement.placer import EVERY_REPLICA, Placer, Replica

T = TypeVar("T")

#: Seconds of prefill that keep a replica busy, and that a light tenant may still queue behind.
_BACKLOG, _LIGHT_BACKLOG = 0.01, 0.5
#: A tenant is light below this part of its fair share of the open requests, and this debt.
_LIGHT_SHARE, _LIGHT_DEBT = 0.75, 16_384
#: Slots are kept for light tenants until a single one has been alone for this long.
_COMPANY_SECONDS = 300
_LEAST_CHARGE, _TRIFLING_TOKENS = 16, 128


class Gate(Generic[T]):
    def __init__(self, placer: Placer) -> None:
        self.queue: FairQueue[T] = FairQueue()
        #: Requests that have been let in and are still open.
        self.inside: Counter[Party] = Counter()
        #: How many share these replicas, this one included.
        self.routers = 1
        self._placer = placer
        self._last_party: Party | None = None
        self._company_until = -math.inf

    def lets_through(self, party: Party, now: float) -> bool:
        """Call on each arrival. If it says no, add a waiter to the queue."""
        if party != self._last_party:
            if self._last_party:
                self._company_until = now + _COMPANY_SECONDS
            self._last_party = party
        if self.queue:
            return False
        self._placer.advance(now)
        keeps_spare = now < self._company_until
        for replica in self._placer.serving:
            if self._has_room(replica, now, _BACKLOG, keeps_spare):
                return True
        return not self._placer.serving  # placement will say that there is none

    def keeps_spare_from(self, party: Party, now: float) -> bool:
        return now < self._company_until and not self._is_light(party)

    def enter(self, party: Party) -> None:
        self.inside[party] += 1

    def leave(self, party: Party) -> None:
        self.inside[party] -= 1
        if not self.inside[party]:
            del self.inside[party]

    def release(self, now: float) -> tuple[Waiter[T], int] | None:
        """Take the next waiter that there is room for, with the replicas to place it among.
        Place it before asking again.
        """
        if not self.queue:
            return None
        placer = self._placer
        placer.advance(now)
        if (room := self._room(now, _BACKLOG, now < self._company_until)) or not placer.serving:
            line = self.queue.next_line()
        else:
            solvent = (each for each in self.queue.contenders() if each.deficit > -_LIGHT_DEBT)
            light = next((each for each in solvent if self._is_light(each.party)), None)
            if light is None or not (room := self._soonest(now)):
                return None
            line = light
        waiter = line.warmest(lambda waiter: placer.loss_among(waiter.key, room))
        self.queue.take(waiter, max(placer.work_of(waiter.key), _LEAST_CHARGE))
        is_warm_elsewhere = placer.loss_among(waiter.key, room) > _TRIFLING_TOKENS
        return waiter, EVERY_REPLICA if is_warm_elsewhere else room

    def _soonest(self, now: float) -> int:
        """The replica that could start on a light tenant's request first, as a bit."""
        placer = self._placer
        able = (each for each in placer.serving if self._has_room(each, now, _LIGHT_BACKLOG, False))
        soonest = min(able, key=lambda each: placer.backlog(each, now), default=None)
        return soonest.bit if soonest else 0

    def _is_light(self, party: Party) -> bool:
        weights = party.weight + sum(other.weight for other in self.inside if other != party)
        fair = self.inside.total() * party.weight / weights
        return self.inside[party] < _LIGHT_SHARE * fair

    def _room(self, now: float, backlog: float, keeps_spare: bool) -> int:
        """The replicas that have room, as bits."""
        serving = self._placer.serving
        return sum(each.bit for each in serving if self._has_room(each, now, backlog, keeps_spare))

    def _has_room(self, replica: Replica, now: float, backlog: float, keeps_spare: bool) -> bool:
        placer = self._placer
        active = replica.active + (replica.unseen_active if placer.conditions.unseen else 0)
        # A router hears late of the room that others make, so it may always have its share.
        is_shared = self.routers > 1
        if is_shared:
            active = min(active, replica.own_active * self.routers)
        if active >= replica.slots - (replica.spare_slots if keeps_spare else 0):
            return False
        return (is_shared and not replica.own_queued) or placer.backlog(replica, now) < backlog
