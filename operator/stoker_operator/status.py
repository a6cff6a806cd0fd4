"""A resource's status."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stoker_operator.resource import Condition, SchemaRegistry, Status
from stoker_operator.warming.progress import Progress

_MOST_PROBLEMS = 20
_LONGEST_PROBLEM = 500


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

    def condition(kind: str, holds: bool, reason: str, message: str) -> Condition:
        same = (c for c in before.conditions if (c.type, c.status) == (kind, str(holds)))
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=next((c.last_transition_time for c in same), now),
        )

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


def _warming_problems(pods: Mapping[str, Progress]) -> list[str]:
    where = defaultdict(list)
    for name, progress in sorted(pods.items()):
        for problem in progress.problems:
            where[problem].append(name)
    return [
        f"{problem}, on {', '.join(names[:3])}{' and others' * (len(names) > 3)}"
        for problem, names in where.items()
    ]
