"""Keep one warming job for each pod that should be warm."""

from collections.abc import Mapping

from stoker_operator.pods import gates
from stoker_operator.pods.assignments import Assignment, declared_by
from stoker_operator.registry.reconciler import ReconcileResult
from stoker_operator.warming.items import DeclaredItems
from stoker_operator.warming.progress import Progress
from stoker_operator.warming.target import Target
from stoker_operator.warming.warmer import Warmer


class PodJobs:
    """Starts a job when a pod appears, and replaces it when the pod's engine restarts."""

    def __init__(self, warmer: Warmer) -> None:
        self._warmer = warmer
        #: By the resources that select a pod. A job starts again when it gets another object.
        self._declared: dict[tuple[str, ...], DeclaredItems] = {}
        self._result = ReconcileResult()

    def update(self, assigned: Mapping[str, Assignment], result: ReconcileResult) -> None:
        if result is not self._result and _declarations(result) != _declarations(self._result):
            self._declared = {}
        self._result = result
        for name, job in list(self._warmer.jobs.items()):
            target = _target_of(assigned[name]) if name in assigned else None
            if target != job.target:
                job.target.is_leaving = not target or target.pod_uid != job.target.pod_uid
                self._warmer.remove(name)
        for name, assignment in assigned.items():
            if not assignment.pod.status.ip:
                continue
            target, declared = _target_of(assignment), self._declared_for(assignment)
            job = self._warmer.jobs.get(name) or self._warmer.add(target, declared)
            job.target.is_gated = target.is_gated
            job.want(declared)

    def progress_of(self, assignment: Assignment) -> Progress:
        """What was warmed before the engine's last restart counts for nothing."""
        job = self._warmer.jobs.get(assignment.pod.name)
        return job.progress if job and job.target == _target_of(assignment) else Progress()

    def _declared_for(self, assignment: Assignment) -> DeclaredItems:
        owners = tuple(resource.owner for resource in assignment.resources)
        if owners not in self._declared:
            self._declared[owners] = declared_by(assignment.resources, self._result.records)
        return self._declared[owners]


def _target_of(assignment: Assignment) -> Target:
    pod, port = assignment.pod, assignment.port
    restarts = pod.restarts(port)
    is_gated = pod.has_gate and not gates.is_open(pod, restarts)
    return Target(pod.name, pod.url(port), pod.metadata.uid, restarts, is_gated)


def _declarations(result: ReconcileResult) -> object:
    return result.records, [(resource.owner, resource.spec) for resource in result.resources]
