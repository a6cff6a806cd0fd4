"""A replica's load, and one request's part in it."""

from dataclasses import dataclass, field

from stoker.scheduling.choice import Reason
from stoker.scheduling.speeds import UNLIMITED, Meter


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
    #: The slots that this router's batches take beyond their first.
    batched: int = 0
    #: Requests in the replica's last report that no router has told us of.
    unseen_active: int = 0
    #: The part of `own_queued` that has had ample time for its prefill.
    overdue: int = 0
    #: When its queue last moved, or began.
    moved_at: float = 0.0
    #: What was queued by then. What came later cannot begin before the queue moves again.
    under_way: int = 0
    #: How many requests it can run at once.
    slots: int = UNLIMITED
    #: How many reports in a row have shown requests waiting in the engine.
    reports_with_queue: int = 0
    slowness: float = 1.0
    reports_evictions: bool = False
    meter: Meter = field(default_factory=Meter)

    @property
    def sequences(self) -> int:
        return self.active + self.batched

    @property
    def spare_slots(self) -> int:
        """What a flood leaves free for other tenants."""
        return min(self.slots // 16, 2 + self.slots // 64)

    @property
    def is_queueing(self) -> bool:
        return self.reports_with_queue > 1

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
    opens_conversation: bool = False
    #: The most that any replica in service holds, and any that is out of service.
    most_held: int = 0
    stranded: int = 0
    #: Whether its first token will be seen, and whether that is late.
    streams: bool = True
    is_overdue: bool = False
    width: int = 1
