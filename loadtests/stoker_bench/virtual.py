"""A run in virtual time: the router's own placement code and the simulated schedulers, with no
sockets between them.
"""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count

from stoker.prompts.blocks import Key
from stoker.prompts.keyer import Keyer
from stoker.scheduling.admission import Gate
from stoker.scheduling.bookings import Placement
from stoker.scheduling.choice import Policy
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS
from stoker.scheduling.mirror import CacheMirror
from stoker.scheduling.placer import EVERY_REPLICA, Placer
from stoker.scheduling.queue import Party, Waiter
from stoker.wire.usage import Usage
from stoker_bench.model import MODEL
from stoker_bench.results import Outcome, Result, summarize
from stoker_bench.scenario import Scenario, filler_answer
from stoker_sim.scheduler import Job, Scheduler

_REPORT_SECONDS = 1.0
_NEWS_SECONDS = 0.003
_QUEUE_TICK_SECONDS = 0.01


class VirtualRun:
    def __init__(
        self,
        scenario: Scenario,
        keyer: Keyer,
        policy: Policy = Policy.PREFIX,
        routers: int = 1,
        kv_events: bool = False,
        shares_news: bool = True,
        max_blocks: int = DEFAULT_MAX_BLOCKS,
    ) -> None:
        self.now = 0.0
        self.outcomes = [Outcome() for _ in scenario.workload.requests]
        self.placers = [Placer(policy, max_blocks) for _ in range(routers)]
        self.shares_news = shares_news
        self._gates: list[Gate[int]] = [Gate(placer) for placer in self.placers]
        for gate in self._gates:
            gate.routers = routers if shares_news else 1
        # The other policies stand for an ordinary load balancer, which has no queue.
        self._queues = policy is Policy.PREFIX
        self._is_ticking = False
        self._scenario = scenario
        self._keyer = keyer
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._open = len(self.outcomes)
        self._schedulers: dict[str, Scheduler] = {}
        self._mirrors: dict[str, list[CacheMirror]] = {}
        #: For each busy replica, when its batch began and will end.
        self._batches: dict[str, tuple[float, float]] = {}
        for number, hardware in enumerate(scenario.fleet):
            name = f"replica-{number}"
            self._schedulers[name] = Scheduler(hardware, publishes=kv_events)
            self._mirrors[name] = []
            for placer in self.placers:
                replica = placer.add(name, hardware.cache_tokens)
                if kv_events:
                    self._mirrors[name].append(mirror := CacheMirror(placer.index, replica, MODEL))
                    mirror.budget = max_blocks // len(scenario.fleet)

    def run(self, rate: float) -> Result:
        for number, due in enumerate(self._scenario.arrivals(rate)):
            self._at(due, partial(self._arrive, number))
        self._at(_REPORT_SECONDS, self._report)
        while self._open:
            self.now, _, happen = heapq.heappop(self._agenda)
            happen()
            self._release()
        work = [scheduler.load().total_prefill_busy_us for scheduler in self._schedulers.values()]
        return summarize(self._scenario, self.outcomes, work)

    def _at(self, when: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (when, next(self._order), happen))

    def _arrive(self, number: int) -> None:
        request = self._scenario.workload.requests[number]
        key = self._keyer.key(request.api.shape, request.prompt(), MODEL)
        gate, party = self._gates[number % len(self._gates)], Party(request.tenant)
        if gate.lets_through(party, self.now) or not self._queues:
            self._place(number, key, self.now, EVERY_REPLICA)
        else:
            gate.queue.add(Waiter(party, key, 0, self.now, number))

    def _release(self) -> None:
        for gate in self._gates:
            while released := gate.release(self.now):
                waiter, among = released
                assert waiter.key
                self._place(waiter.item, waiter.key, waiter.since, among)
            if gate.queue and not self._is_ticking:
                self._is_ticking = True
                self._at(self.now + _QUEUE_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False

    def _place(self, number: int, key: Key, arrived: float, among: int) -> None:
        request, router = self._scenario.workload.requests[number], number % len(self.placers)
        shape, body, keyer = request.api.shape, request.prompt(), self._keyer
        placer, gate, party = self.placers[router], self._gates[router], Party(request.tenant)
        keeps_spare = gate.keeps_spare_from(party, self.now)
        placement = placer.place(
            key, self.now, answer_limit=request.answer, among=among, keeps_spare=keeps_spare
        )
        assert placement
        gate.enter(party)
        name = placement.replica.name
        for other in self.placers:
            if other is not placer and self.shares_news and placer.policy is Policy.PREFIX:
                self._at(self.now + _NEWS_SECONDS, partial(other.hear_of, name, key))
        self._share_load(name)
        job = Job(
            keyer.tokens(keyer.prompts(shape, body)[0]),
            filler_answer(number, request.answer),
            partial(self._progress, number, arrived, placement),
            (request.salt, ""),
        )
        scheduler = self._schedulers[name]
        if not scheduler.fits(job):
            scheduler.abort(job)
            return
        scheduler.waiting.append(job)
        if name not in self._batches:
            self._begin(name)
        elif seconds := scheduler.cut_short(self.now - (began := self._batches[name][0])):
            self._wait(name, began, seconds)

    def _progress(self, number: int, arrived: float, placement: Placement, job: Job) -> None:
        outcome, router = self.outcomes[number], number % len(self.placers)
        placer = self.placers[router]
        if outcome.replica is None:
            outcome.replica, outcome.first_token = placement.replica.name, self.now - arrived
            placer.first_token(placement, self.now)
        elif not job.done:
            return
        if job.done:
            outcome.total, outcome.failed = self.now - arrived, job.aborted
            if not job.aborted:
                outcome.prompt, outcome.cached = job.prompt_tokens, job.cached
            placer.finish(placement, Usage(job.prompt_tokens, outcome.cached, job.written))
            self._gates[router].leave(Party(self._scenario.workload.requests[number].tenant))
            self._open -= 1
        self._share_load(placement.replica.name)

    def _share_load(self, name: str) -> None:
        if len(self.placers) == 1 or not self.shares_news:
            return
        views = [placer.replicas[name] for placer in self.placers]
        active, queued = sum(v.own_active for v in views), sum(v.own_queued for v in views)
        for placer, view in zip(self.placers, views, strict=True):
            others = name, active - view.own_active, queued - view.own_queued
            heard_at = self.now + _NEWS_SECONDS
            self._at(heard_at, partial(placer.set_peer_load, *others, heard_at))

    def _begin(self, name: str) -> None:
        scheduler = self._schedulers[name]
        if (seconds := scheduler.begin(most_steps=2**31)) is not None:
            self._wait(name, self.now, seconds)
        if events := scheduler.cache.events:
            scheduler.cache.events = []
            for mirror in self._mirrors[name]:
                mirror.apply(events)

    def _wait(self, name: str, began: float, seconds: float) -> None:
        batch = self._batches[name] = began, began + seconds
        self._at(began + seconds, partial(self._end, name, batch))

    def _end(self, name: str, batch: tuple[float, float]) -> None:
        if self._batches.get(name) is batch:  # otherwise it was cut short
            del self._batches[name]
            self._schedulers[name].end()
            self._begin(name)

    def _report(self) -> None:
        loads = {name: scheduler.load() for name, scheduler in self._schedulers.items()}
        for placer in self.placers:
            for name, load in loads.items():
                placer.take_report(name, load)
            placer.learn()
        self._at(self.now + _REPORT_SECONDS, self._report)
