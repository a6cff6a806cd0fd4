"""The leader's work. Each loop compares what is with what should be, and writes the difference."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from time import time

import msgspec
from pydantic import ValidationError

from stoker.errors import StokerError
from stoker.kube.api import Kube, KubeError
from stoker.kube.informer import Informer
from stoker.kube.pods import Pod, read_pod
from stoker.registry.service import Registry
from stoker.runtime.tasks import Tasks, together
from stoker_operator import writes
from stoker_operator.adapter_controller import AdapterController
from stoker_operator.adapters.keeper import Keeper
from stoker_operator.metrics import Metrics
from stoker_operator.pods import gates
from stoker_operator.pods.assignments import Assignment, assign, budget_of
from stoker_operator.pods.jobs import PodJobs
from stoker_operator.pods.releases import ReleaseFilter
from stoker_operator.registry.reconciler import Reconciler
from stoker_operator.resource import API_VERSION, KIND, PLURAL, SchemaRegistry, Status
from stoker_operator.status import status_of
from stoker_operator.warming.progress import Progress
from stoker_operator.warming.warmer import Warmer

log = logging.getLogger(__name__)

# More opens a large scale-up's gates sooner, and asks more of the API server.
_GATE_WRITES_AT_ONCE = 8


class Controller:
    """Watches pods and SchemaRegistries, and updates the registry, jobs, gates and statuses."""

    def __init__(
        self,
        kube: Kube,
        registry: Registry,
        warmer: Warmer,
        keeper: Keeper,
        metrics: Metrics,
        release: str | None,
    ) -> None:
        self._kube = kube
        self._registry = registry
        self._warmer = warmer
        self._metrics = metrics
        self._pods = Informer(kube, kube.path("v1", "pods"), "", read_pod)
        self._resources = Informer(kube, kube.path(API_VERSION, PLURAL), "", _read_resource)
        self._own = ReleaseFilter(kube, release)
        self._reconciler = Reconciler(kube, registry)
        self._jobs = PodJobs(warmer)
        self._adapters = AdapterController(kube, keeper, warmer, self._own)
        self._has_jobs = asyncio.Event()
        self._assigned: dict[str, Assignment] = {}
        self._written: dict[str, Status] = {}

    def start(self, tasks: Tasks) -> None:
        """A fault in one loop restarts that loop, and the others go on."""
        tasks.supervise(self._pods.follow)
        tasks.supervise(self._resources.follow)
        tasks.supervise(self._own.follow)
        tasks.supervise(_every(0.25, self._reconcile))
        tasks.supervise(_every(0.2, self._update_jobs))
        tasks.supervise(_every(0.2, self._update_gates))
        tasks.supervise(_every(0.5, self._update_statuses))
        tasks.supervise(self._adapters.resources.follow)
        tasks.supervise(self._place_adapters)
        tasks.supervise(_every(0.5, self._adapters.update_statuses))

    async def _place_adapters(self) -> None:
        await self._has_jobs.wait()
        await self._adapters.place_forever()

    async def _reconcile(self) -> None:
        await self._resources.listed.wait()
        await self._registry.copy.settled.wait()
        await self._own.is_ready.wait()
        await self._reconciler.step(self._own_resources())

    def _all_resources(self) -> list[SchemaRegistry]:
        return [resource for resource in self._resources.items.values() if resource]

    def _own_resources(self) -> list[SchemaRegistry]:
        return self._own.resources(self._all_resources(), self._registry.copy.records)

    def _own_pods(self) -> list[Pod]:
        return self._own.pods(self._pods.items.values(), self._all_resources())

    async def _update_jobs(self) -> None:
        with suppress(TimeoutError):  # without the CRD, gates still open at the default deadline
            await asyncio.wait_for(self._resources.listed.wait(), 10)
        result = self._reconciler.result
        listed = self._own_resources()
        self._assigned = assign(self._own_pods(), result.resources if result else listed)
        if result is None:
            return  # with nothing to warm, every gate would open; their deadlines still run
        self._jobs.update(self._assigned, result)
        if self._pods.listed.is_set():
            self._has_jobs.set()
        jobs = self._warmer.jobs.values()
        self._metrics.count_pods([job.progress for job in jobs])
        self._metrics.closed_gates.set(sum(job.target.is_gated for job in jobs))

    async def _update_gates(self) -> None:
        due = []
        for found in self._assigned.values():
            seconds = budget_of(found.resources).seconds
            restarts, progress = found.pod.restarts(found.port), self._jobs.progress_of(found)
            if gate := gates.next_gate(found.pod, restarts, progress, seconds, time()):
                due.append((found.pod, gate))
        for pod in (pod for pod in self._own_pods() if pod.is_follower):
            idle = Progress(is_finished=True, summary="only the leader takes requests")
            if gate := gates.next_gate(pod, 0, idle, 0, time()):
                due.append((pod, gate))
        remaining = iter(due)

        async def write() -> None:
            for pod, gate in remaining:
                if await writes.set_gate(self._kube, pod, gate) and gate.status == "True":
                    self._metrics.gates.labels(gate.reason).inc()
                    if gate.reason == gates.DEADLINE_EXCEEDED:
                        await writes.warn_of_pod(self._kube, pod, gate.reason, gate.message)

        await together(write() for _ in range(min(len(due), _GATE_WRITES_AT_ONCE)))

    async def _update_statuses(self) -> None:
        if not (result := self._reconciler.result) or not result.is_applied:
            return
        self._written = {
            r.metadata.uid: self._written.get(r.metadata.uid, r.status) for r in result.resources
        }
        self._metrics.problems.set(sum(len(status.problems) for status in self._written.values()))
        for resource in result.resources:
            uid, current = resource.metadata.uid, self._resources.items.get(resource.metadata.name)
            pods = {
                name: self._jobs.progress_of(found)
                for name, found in self._assigned.items()
                if any(other.owner == resource.owner for other in found.resources)
            }
            before, refused = self._written[uid], result.problems.get(resource.owner, ())
            status = status_of(
                resource, before, refused, result.failure, result.digests[uid], pods, writes.now()
            )
            if current and current.metadata.uid == uid and status != current.status:
                await writes.set_status(self._kube, PLURAL, resource.metadata, status)
                self._written[uid] = status
                for problem in (new for new in status.problems if new not in before.problems):
                    log.warning("%s: %s", resource.owner, problem)
                    with suppress(KubeError):
                        await writes.warn_of_resource(self._kube, KIND, resource.metadata, problem)


def _every(seconds: float, step: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
    @wraps(step)  # the supervisor logs a loop by its name
    async def loop() -> None:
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

    return loop


def _read_resource(raw: msgspec.Raw) -> SchemaRegistry | None:
    try:
        return SchemaRegistry.model_validate_json(bytes(raw))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        log.warning(
            "a SchemaRegistry has a %s that this release cannot read; it is left out", where
        )
        return None
