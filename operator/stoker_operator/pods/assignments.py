"""Which pods are warmed, and with what."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stoker.kube.pods import Pod
from stoker.registry.records import Record
from stoker_operator.registry.declarations import entries_of
from stoker_operator.resource import DEFAULT_PORT, SchemaRegistry, Warming
from stoker_operator.warming.items import Budget, DeclaredItems, declared_in


class Assignment(NamedTuple):
    """A pod to warm, and the resources that select it."""

    pod: Pod
    #: Empty for a pod that only has the readiness gate, which must still be opened.
    resources: Sequence[SchemaRegistry]

    @property
    def port(self) -> int:
        return self.resources[0].spec.port if self.resources else DEFAULT_PORT


def assign(pods: Iterable[Pod], resources: Sequence[SchemaRegistry]) -> dict[str, Assignment]:
    found = {}
    for pod in pods:
        selecting = [r for r in resources if r.spec.selector.matches(pod.metadata.labels)]
        if (selecting or pod.has_gate) and not (pod.is_follower or pod.is_leaving):
            found[pod.name] = Assignment(pod, selecting)
    return found


def declared_by(
    resources: Sequence[SchemaRegistry], records: Mapping[str, Record]
) -> DeclaredItems:
    """What these resources own, in their order, and then what was registered through the API."""
    owned = (
        key
        for resource in resources
        for key, _, _ in entries_of(resource)
        if key in records and records[key].owner == resource.owner
    )
    free = sorted(key for key, record in records.items() if not record.owner)
    in_order = ((key, records[key]) for key in dict.fromkeys([*owned, *free]))
    return declared_in(in_order, budget_of(resources))


def budget_of(resources: Sequence[SchemaRegistry]) -> Budget:
    budgets = [resource.spec.warming for resource in resources] or [Warming()]
    return Budget(max(b.seconds for b in budgets), max(b.cache_percent for b in budgets))
