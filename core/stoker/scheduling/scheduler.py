"""The scheduler: a `Demand` goes in, and a `Lease`, a `Ticket` or a `Refusal` comes out.

The proxy and the virtual-time benchmark both drive it. Neither decides anything itself.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from stoker.scheduling import names
from stoker.scheduling.admission import Admission
from stoker.scheduling.bookings import Bookings, Lease
from stoker.scheduling.catalog import Catalog
from stoker.scheduling.conversations import Turn
from stoker.scheduling.demand import Cause, Demand, Refusal
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS
from stoker.scheduling.pacing import Pacer
from stoker.scheduling.pairs import cheaper_side
from stoker.scheduling.placement import Policy, choose, eligible_replicas
from stoker.scheduling.pool import Pool
from stoker.scheduling.queue import FairQueue, Ticket
from stoker.scheduling.replica import ReplicaSet
from stoker.scheduling.sharing import PoolUpdate, Sharing
from stoker.scheduling.split import Split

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
    #: Whether agents' turns are held while the caches are full. It needs the queue.
    paces: bool = True
    queue_timeout: float = 60.0
    max_queue_bytes: int = 64 * 2**20


class _Model:
    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.pool = Pool(options.max_index_blocks)
        self.sharing = Sharing(self.pool)
        self.bookings = Bookings(self.pool, self.sharing)
        self.admission = Admission(self.pool, self.bookings)
        self.pacer = Pacer(self.pool, options.queue_timeout)
        self.split = Split()
        self.queue, self.held = self.admission.queue, self.pacer.held
        #: The pool's version when the tickets' eligible replicas were last worked out.
        self.filtered_at = 0

    def advance(self, now: float) -> None:
        self.bookings.advance(now)
        self.pacer.advance(now)

    def discard(self, ticket: Ticket) -> None:
        self.queue.discard(ticket)
        self.held.discard(ticket)


class Scheduler:
    """Decides where and when every request runs, for all models."""

    def __init__(self, options: Options = Options()) -> None:
        #: Workers' reports and other routers' updates go straight to these.
        self.pools: dict[str, Pool] = {}
        self.catalog = Catalog()
        self._options = options
        self._models: dict[str, _Model] = {}

    def add_model(self, name: str) -> Pool:
        model = self._models[name] = _Model(name, self._options)
        self.pools[name] = model.pool
        return model.pool

    def declare(self, catalog: Catalog) -> None:
        """Its models must have been added."""
        self.catalog = catalog
        for name, model in self._models.items():
            model.split.shares = catalog.models[name].split if name in catalog.models else {}

    def remove_model(self, name: str) -> None:
        """It must have no replica left, and so no ticket that `poll` has not refused."""
        del self._models[name], self.pools[name]

    def queue_of(self, name: str) -> FairQueue:
        return self._models[name].queue

    def tick(self, name: str, now: float) -> None:
        """Call after each round of reports."""
        self._models[name].advance(now)
        self._models[name].sharing.expire(now)
        self.pools[name].update_estimates()

    def take_own_updates(self) -> dict[str, PoolUpdate]:
        """What the other routers have not been told yet, by model."""
        updates = ((name, model.sharing.take_own_update()) for name, model in self._models.items())
        return {name: update for name, update in updates if update}

    def apply_peer_updates(self, updates: Mapping[str, PoolUpdate], now: float) -> None:
        for name in updates.keys() & self._models.keys():
            self._models[name].sharing.apply_peer_update(updates[name], now)

    def pacer_of(self, name: str) -> Pacer:
        return self._models[name].pacer

    def open_sequences(self, name: str) -> int:
        return model.bookings.sequences if (model := self._models.get(name)) else 0

    def resolve(
        self, name: str, allowed: Set[str] | None = None, is_fleet_known: bool = True
    ) -> tuple[str, str] | Refusal:
        """The model and the adapter that a client means by this name."""
        return names.resolve(name, self.pools, self.catalog, allowed, is_fleet_known)

    def submit(self, demand: Demand, now: float) -> Lease | Ticket | Refusal:
        """Call `poll` after getting a ticket: its turn may have come already."""
        model = self._models.get(demand.model)
        if model is None:
            return _no_replica(demand)
        options, turn = self._options, None
        if demand.key and options.policy is Policy.PREFIX and not demand.pinned:
            turn = model.pool.conversations.turn_of(demand.key, demand.tenant, now)
        if model.split.shares and not (demand.pools or demand.pinned):
            demand.pools = model.split.pools_for(demand, turn)
        with_room = eligible = eligible_replicas(model.pool, demand)
        if not eligible:
            return _no_replica(demand)
        model.advance(now)
        if demand.may_wait and options.has_queue:
            model.admission.note_arrival(demand.tenant, now)
            if turn and options.paces:
                with_room = model.pacer.room_for(turn, eligible, now)
            if not with_room:
                model.pacer.hold(ticket := Ticket(demand, now, eligible, turn))
                return ticket
            if model.admission.must_wait(with_room, now):
                model.queue.add(ticket := Ticket(demand, now, with_room, turn))
                return ticket
        return self._grant(model, demand, turn, eligible, with_room, now)

    def cancel(self, ticket: Ticket) -> None:
        if model := self._models.get(ticket.demand.model):
            model.discard(ticket)

    def poll(self, now: float) -> list[Decision]:
        """Decide the tickets that can be decided. Call it whenever a lease is confirmed or closed,
        and every `POLL_SECONDS`.
        """
        decisions: list[Decision] = []
        for model in self._models.values():
            if model.queue.count or model.held.count:
                model.advance(now)
                decisions += self._filter_again(model, now)
                for ticket, replica in model.pacer.release(now):
                    ticket.eligible = replica.bit
                    model.queue.add(ticket)
                while released := model.admission.next_ticket(now):
                    decisions.append(self._redeem(model, *released, now))
                decisions += [self._end_hold(model, each, now) for each in model.pacer.overdue(now)]
                decisions += self._shed_overdue(model, now)
        return decisions + self._keep_within_memory(now)

    def _grant(
        self,
        model: _Model,
        demand: Demand,
        turn: Turn | None,
        eligible: ReplicaSet,
        with_room: ReplicaSet,
        now: float,
    ) -> Lease:
        headroom, commits = model.admission.leaves_headroom(demand.tenant), model.bookings.commits
        policy = self._options.policy
        if model.pool.prefill_bits and policy is Policy.PREFIX:
            with_room = cheaper_side(model.pool, demand, with_room)
        choice = choose(model.pool, demand, policy, eligible, with_room, headroom, commits)
        return model.bookings.commit(demand, choice, turn, now)

    def _redeem(self, model: _Model, ticket: Ticket, with_room: ReplicaSet, now: float) -> Decision:
        model.discard(ticket)
        eligible = eligible_replicas(model.pool, ticket.demand)
        # Its history may have been copied off a draining replica while it waited.
        with_room = with_room & eligible or eligible
        return ticket, self._grant(model, ticket.demand, ticket.turn, eligible, with_room, now)

    def _end_hold(self, model: _Model, ticket: Ticket, now: float) -> Decision:
        """A hold is never the cause of a refusal: the turn goes where it does the least harm."""
        replica, _ = model.pacer.roomiest(ticket, ticket.eligible)
        return self._redeem(model, ticket, replica.bit if replica else ticket.eligible, now)

    def _filter_again(self, model: _Model, now: float) -> list[Decision]:
        """When replicas have changed, some tickets may have nothing left to wait for."""
        pool = model.pool
        if model.filtered_at == pool.version:
            return []
        model.filtered_at = pool.version
        decisions: list[Decision] = []
        for ticket in [*model.queue, *model.held]:
            ticket.eligible = eligible_replicas(pool, ticket.demand)
            if not ticket.eligible:
                model.discard(ticket)
                decisions.append((ticket, _no_replica(ticket.demand)))
            elif not ticket.eligible & pool.serving_bits:
                decisions.append(self._redeem(model, ticket, ticket.eligible, now))
        return decisions

    def _shed_overdue(self, model: _Model, now: float) -> list[Decision]:
        limit = self._options.queue_timeout
        return [
            _shed(
                model, ticket, Cause.QUEUE_TIMEOUT, f"no replica had room within {limit:g} s", limit
            )
            for ticket in model.queue.older_than(now - limit)
        ]

    def _keep_within_memory(self, now: float) -> list[Decision]:
        """Holds end early. If that is not enough, the tenant that has the most waiting for its
        weight loses its newest requests.
        """
        models, decisions = self._models.values(), []
        while sum(m.queue.bytes + m.held.bytes for m in models) > self._options.max_queue_bytes:
            if holding := next((model for model in models if model.held), None):
                decisions.append(self._end_hold(holding, next(iter(holding.held)), now))
                continue
            if sum(model.queue.count for model in models) == 1:
                break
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
