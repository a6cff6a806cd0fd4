"""A resource's status."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from stoker_operator.adapter_resource import AdapterStatus, ModelAdapter
from stoker_operator.resource import Condition, SchemaRegistry, Status
from stoker_operator.warming.progress import Progress

_MOST_PROBLEMS = 20
_LONGEST_PROBLEM = 500
_MOST_PODS = 100


def status_of(
    resource: SchemaRegistry,
    before: Status,
    refused: Sequence[str],
    failure: str | None,
    digests: Mapping[str, str],
    pods: Mapping[str, Progress],
    now: str,
) -> Status:
    """Ready never turns false: Helm would wait on it, and one bad entry would fail an upgrade."""
    causes = {
        "RegistryUnavailable": [failure] if failure else [],
        "EntryRefused": list(refused),
        "WarmingFailed": _warming_problems(pods),
    }
    found = [problem[:_LONGEST_PROBLEM] for problems in causes.values() for problem in problems]
    cause = next((cause for cause, problems in causes.items() if problems), "AsDeclared")
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    condition = partial(_condition, before.conditions, now)
    return Status(
        observed_generation=resource.metadata.generation,
        conditions=[
            condition("Ready", True, "Reconciled", "the operator has acted on this spec"),
            condition("Degraded", bool(found), cause, found[0] + more if found else ""),
        ],
        problems=found[:_MOST_PROBLEMS],
        versions=len(digests),
        pods=len(pods),
        warm_pods=sum(progress.is_finished for progress in pods.values()),
        digests=dict(digests),
    )


def adapter_status_of(
    resource: ModelAdapter, pods: Sequence[str], problems: Sequence[str], now: str
) -> AdapterStatus:
    condition = partial(_condition, resource.status.conditions, now)
    problem = problems[0] if problems else ""
    return AdapterStatus(
        observed_generation=resource.metadata.generation,
        conditions=[
            condition("Ready", bool(pods), "Loaded" if pods else "NotLoaded", ""),
            condition("Degraded", bool(problem), "NotPlaced" if problem else "AsDeclared", problem),
        ],
        problems=list(problems[:_MOST_PROBLEMS]),
        replicas=len(pods),
        pods=list(pods[:_MOST_PODS]),
    )


def _condition(
    before: Sequence[Condition], now: str, kind: str, holds: bool, reason: str, message: str
) -> Condition:
    same = (c for c in before if (c.type, c.status) == (kind, str(holds)))
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        last_transition_time=next((c.last_transition_time for c in same), now),
    )


def _warming_problems(pods: Mapping[str, Progress]) -> list[str]:
    where = defaultdict(list)
    for name, progress in sorted(pods.items()):
        for problem in progress.problems:
            where[problem].append(name)
    return [
        f"{problem}, on {', '.join(names[:3])}{' and others' * (len(names) > 3)}"
        for problem, names in where.items()
    ]
