"""The leader's work. Each loop compares what is with what should be, and writes the difference."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import time

import msgspec
from pydantic import ValidationError

from stoker.errors import StokerError
from stoker.kube.api import Kube, KubeError
from stoker.kube.pods import read_pod
from stoker.kube.watched import Watched
from stoker.registry.service import Registry
from stoker.runtime.tasks import together
from stoker_operator import writes
from stoker_operator.metrics import Metrics
from stoker_operator.pods import gates
from stoker_operator.pods.assignments import Assignment, assign, budget_of, declared_by
from stoker_operator.registry.reconciler import Outcome, Reconciler
from stoker_operator.resource import API_VERSION, PLURAL, SchemaRegistry, Status
from stoker_operator.status import status_of
from stoker_operator.warming.items import Declared
from stoker_operator.warming.progress import Progress
from stoker_operator.warming.warmer import Warmer

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, kube: Kube, registry: Registry, warmer: Warmer, metrics: Metrics) -> None:
        self._kube = kube
        self._registry = registry
        self._warmer = warmer
        self._metrics = metrics
        self._pods = Watched(kube, kube.path("v1", "pods"), "", read_pod)
        self._resources = Watched(kube, kube.path(API_VERSION, PLURAL), "", _read_resource)
        self._reconciler = Reconciler(kube, registry)
        self._assigned: dict[str, Assignment] = {}
        self._lives: dict[str, tuple[str, str, int]] = {}
        self._declared: dict[tuple[str, ...], Declared] = {}
        self._declared_from = Outcome()
        self._written: dict[str, Status] = {}

    async def run(self) -> None:
        await together(
            [
                self._pods.follow(),
                self._resources.follow(),
                _every(0.25, self._reconcile),
                _every(0.2, self._assign_jobs),
                _every(0.2, self._move_gates),
                _every(0.5, self._report),
            ]
        )

    async def _reconcile(self) -> None:
        await self._resources.listed.wait()
        await self._registry.copy.settled.wait()
        await self._reconciler.step([r for r in self._resources.items.values() if r])

    async def _assign_jobs(self) -> None:
        with suppress(TimeoutError):  # without the CRD, gates still open at the default deadline
            await asyncio.wait_for(self._resources.listed.wait(), 10)
        outcome, warmer = self._reconciler.outcome, self._warmer
        listed = list(filter(None, self._resources.items.values()))
        self._assigned = assign(self._pods.items.values(), outcome.resources if outcome else listed)
        if outcome is None:
            return  # an empty warm set would open every gate; their deadlines still run
        for name, life in list(self._lives.items()):
            found = self._assigned.get(name)
            if not found or found.pod.life(found.port) != life:
                uid, _, _ = life
                warmer.jobs[name].is_leaving = not found or found.pod.metadata.uid != uid
                warmer.remove(name)
                del self._lives[name]
        for name, found in self._assigned.items():
            if not found.pod.status.ip:
                continue
            declared = self._declared_for(found, outcome)
            if name not in self._lives:
                uid, url, restarts = self._lives[name] = found.pod.life(found.port)
                warmer.add(name, f"{name} ({uid}, restart {restarts})", url, declared)
            job = warmer.jobs[name]
            job.want(declared)
            is_open = gates.is_open(found.pod, found.pod.restarts(found.port))
            job.is_gated = found.pod.has_gate and not is_open
        self._metrics.count_pods([job.progress for job in warmer.jobs.values()])
        self._metrics.closed_gates.set(sum(job.is_gated for job in warmer.jobs.values()))

    def _declared_for(self, found: Assignment, outcome: Outcome) -> Declared:
        before = self._declared_from
        if outcome is not before:
            specs, old_specs = ([(r.owner, r.spec) for r in o.resources] for o in (outcome, before))
            if outcome.records != before.records or specs != old_specs:
                self._declared = {}
            self._declared_from = outcome
        if (owners := tuple(r.owner for r in found.resources)) not in self._declared:
            self._declared[owners] = declared_by(found.resources, outcome.records)
        return self._declared[owners]

    def _progress_of(self, name: str, found: Assignment) -> Progress:
        """A result from another container's life counts for nothing."""
        is_current = self._lives.get(name) == found.pod.life(found.port)
        return self._warmer.jobs[name].progress if is_current else Progress()

    async def _move_gates(self) -> None:
        due = []
        for name, found in self._assigned.items():
            seconds = budget_of(found.resources).seconds
            restarts, progress = found.pod.restarts(found.port), self._progress_of(name, found)
            if gate := gates.next_gate(found.pod, restarts, progress, seconds, time()):
                due.append((found.pod, gate))
        for pod in (pod for pod in self._pods.items.values() if pod.is_follower):
            idle = Progress(is_settled=True, summary="only the leader takes requests")
            if gate := gates.next_gate(pod, 0, idle, 0, time()):
                due.append((pod, gate))
        remaining = iter(due)

        async def write() -> None:
            for pod, gate in remaining:
                if await writes.set_gate(self._kube, pod, gate) and gate.status == "True":
                    self._metrics.gates.labels(gate.reason).inc()
                    if gate.reason == gates.OVERDUE:
                        await writes.warn_of_pod(self._kube, pod, gate.reason, gate.message)

        await together(write() for _ in range(min(len(due), 8)))

    async def _report(self) -> None:
        if not (outcome := self._reconciler.outcome) or not outcome.is_applied:
            return
        self._written = {
            r.metadata.uid: self._written.get(r.metadata.uid, r.status) for r in outcome.resources
        }
        self._metrics.problems.set(sum(len(status.problems) for status in self._written.values()))
        for resource in outcome.resources:
            uid, current = resource.metadata.uid, self._resources.items.get(resource.metadata.name)
            pods = {
                name: self._progress_of(name, found)
                for name, found in self._assigned.items()
                if any(other.owner == resource.owner for other in found.resources)
            }
            before, refused = self._written[uid], outcome.problems.get(resource.owner, ())
            status = status_of(
                resource, before, refused, outcome.failure, outcome.digests[uid], pods, writes.now()
            )
            if current and current.metadata.uid == uid and status != current.status:
                await writes.set_status(self._kube, resource, status)
                self._written[uid] = status
                for problem in (new for new in status.problems if new not in before.problems):
                    log.warning("%s: %s", resource.owner, problem)
                    with suppress(KubeError):
                        await writes.warn_of_resource(self._kube, resource, problem)


async def _every(seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    problem = None
    while True:
        try:
            await step()
            problem = None
        except StokerError as error:
            if str(error) != problem:
                log.warning("%s", problem := str(error))
            await asyncio.sleep(1 + (error.retry_after if isinstance(error, KubeError) else 0))
        await asyncio.sleep(seconds)


def _read_resource(raw: msgspec.Raw) -> SchemaRegistry | None:
    try:
        return SchemaRegistry.model_validate_json(bytes(raw))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        log.warning(
            "a SchemaRegistry has a %s that this release cannot read; it is left out", where
        )
        return None
