"""The scheduler: a `Demand` goes in, and a `Lease`, a `Ticket` or a `Refusal` comes out.

The proxy and the virtual-time benchmark both drive it. Neither decides anything itself.
"""

import math
from collections.abc import Set
from dataclasses import dataclass

from stoker.scheduling import names
from stoker.scheduling.admission import Admission
from stoker.scheduling.bookings import Bookings, Lease
from stoker.scheduling.demand import Cause, Demand, Refusal
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS
from stoker.scheduling.placement import Policy, choose, eligible_replicas
from stoker.scheduling.pool import Pool
from stoker.scheduling.queue import FairQueue, Ticket

#: While tickets wait, call `poll` this often: room also comes with time alone.
POLL_SECONDS = 0.005
_LONGEST_RETRY_AFTER = 30

Decision = tuple[Ticket, Lease | Refusal]


@dataclass(frozen=True, slots=True)
class Options:
    """The scheduler's settings. The router has a flag for each."""

    policy: Policy = Policy.PREFIX
    max_index_blocks: int = DEFAULT_MAX_BLOCKS
    #: Without a queue, each request is sent at once and waits in the engine.
    has_queue: bool = True
    queue_timeout: float = 60.0
    max_queue_bytes: int = 64 * 2**20


class _Model:
    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.pool = Pool(options.max_index_blocks)
        self.bookings = Bookings(self.pool)
        self.admission = Admission(self.pool, self.bookings)
        self.queue = self.admission.queue
        #: The pool's version when the tickets' eligible replicas were last worked out.
        self.filtered_at = 0


class Scheduler:
    """Decides where and when every request runs, for all models."""

    def __init__(self, options: Options = Options()) -> None:
        #: Workers' reports and other routers' updates go straight to these.
        self.pools: dict[str, Pool] = {}
        self._options = options
        self._models: dict[str, _Model] = {}

    def add_model(self, name: str) -> Pool:
        model = self._models[name] = _Model(name, self._options)
        self.pools[name] = model.pool
        return model.pool

    def remove_model(self, name: str) -> None:
        """It must have no replica left, and so no ticket that `poll` has not refused."""
        del self._models[name], self.pools[name]

    def queue_of(self, name: str) -> FairQueue:
        return self._models[name].queue

    def open_sequences(self, name: str) -> int:
        return model.bookings.sequences if (model := self._models.get(name)) else 0

    @property
    def has_tickets(self) -> bool:
        return any(model.queue.count for model in self._models.values())

    def resolve(
        self, name: str, allowed: Set[str] | None = None, is_fleet_known: bool = True
    ) -> tuple[str, str] | Refusal:
        """The model and the adapter that a client means by this name."""
        return names.resolve(name, self.pools, allowed, is_fleet_known)

    def submit(self, demand: Demand, now: float) -> Lease | Ticket | Refusal:
        """Call `poll` after getting a ticket: its turn may have come already."""
        model = self._models.get(demand.model)
        if model is None or not (eligible := eligible_replicas(model.pool, demand)):
            return _no_replica(demand)
        model.bookings.advance(now)
        if demand.may_wait and self._options.has_queue:
            model.admission.note_arrival(demand.tenant, now)
            if model.admission.must_wait(eligible, now):
                model.queue.add(ticket := Ticket(demand, now, eligible))
                return ticket
        return self._grant(model, demand, eligible, eligible, now)

    def cancel(self, ticket: Ticket) -> None:
        if model := self._models.get(ticket.demand.model):
            model.queue.discard(ticket)

    def poll(self, now: float) -> list[Decision]:
        """Decide the tickets that can be decided. Call it whenever a lease is confirmed or closed,
        and every `POLL_SECONDS`.
        """
        decisions: list[Decision] = []
        for model in self._models.values():
            if model.queue.count:
                model.bookings.advance(now)
                decisions += self._filter_again(model, now)
                while released := model.admission.release(now):
                    ticket, with_room = released
                    lease = self._grant(model, ticket.demand, ticket.eligible, with_room, now)
                    decisions.append((ticket, lease))
                decisions += self._shed_overdue(model, now)
        return decisions + self._shed_excess(now)

    def _grant(
        self, model: _Model, demand: Demand, eligible: int, with_room: int, now: float
    ) -> Lease:
        headroom, turn = model.admission.leaves_headroom(demand.tenant), model.bookings.commits
        policy = self._options.policy
        choice = choose(model.pool, demand, policy, eligible, with_room, headroom, turn)
        return model.bookings.commit(demand, choice, now)

    def _filter_again(self, model: _Model, now: float) -> list[Decision]:
        """When replicas have changed, some tickets may have nothing left to wait for."""
        pool = model.pool
        if model.filtered_at == pool.version:
            return []
        model.filtered_at = pool.version
        decisions: list[Decision] = []
        for ticket in list(model.queue):
            demand = ticket.demand
            ticket.eligible = bits = eligible_replicas(pool, demand)
            if not bits & pool.serving_bits:
                model.queue.discard(ticket)
                result = self._grant(model, demand, bits, bits, now) if bits else None
                decisions.append((ticket, result or _no_replica(demand)))
        return decisions

    def _shed_overdue(self, model: _Model, now: float) -> list[Decision]:
        limit = self._options.queue_timeout
        return [
            _shed(
                model, ticket, Cause.QUEUE_TIMEOUT, f"no replica had room within {limit:g} s", limit
            )
            for ticket in model.queue.older_than(now - limit)
        ]

    def _shed_excess(self, now: float) -> list[Decision]:
        """The newest requests of the tenant that has the most waiting for its weight go first."""
        models, decisions = self._models.values(), []
        while (
            sum(model.queue.bytes for model in models) > self._options.max_queue_bytes
            and sum(model.queue.count for model in models) > 1
        ):
            queues = ((model, each) for model in models for each in model.queue.tenant_queues())
            model, largest = max(queues, key=lambda pair: pair[1].bytes_per_weight)
            oldest, newest = next(iter(largest.tickets)), next(reversed(largest.tickets))
            problem = "the queue is full, and this tenant has the most in it"
            decisions.append(_shed(model, newest, Cause.QUEUE_FULL, problem, now - oldest.since))
        return decisions


def _shed(model: _Model, ticket: Ticket, cause: Cause, problem: str, waited: float) -> Decision:
    model.queue.discard(ticket)
    retry_after = min(math.ceil(waited / 2) or 1, _LONGEST_RETRY_AFTER)
    return ticket, Refusal(cause, f"{model.name} is saturated: {problem}", retry_after)


def _no_replica(demand: Demand) -> Refusal:
    return Refusal(Cause.NO_REPLICA, f"no replica of {demand.model} is ready for this request")
