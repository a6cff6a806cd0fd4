"""The operator's Prometheus metrics."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stoker_operator.warming.progress import Progress


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leader = Gauge(
            "stoker_operator_leader", "1 on the operator that holds the Lease.", registry=registry
        )
        self.pods = Gauge(
            "stoker_warming_pods",
            "Pods by state: starting, warming or warm.",
            ["state"],
            registry=registry,
        )
        self.warming = Histogram(
            "stoker_warming_seconds",
            "The time to warm an engine, after a start or a flush.",
            buckets=(0.5, 1, 2, 5, 10, 20, 40, 60, 120, 300, 600),
            registry=registry,
        )
        self.gates = Counter(
            "stoker_gates_opened",
            "Gates opened, by reason: Warm or DeadlineExceeded.",
            ["reason"],
            registry=registry,
        )
        self.labelled: list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = [
            (self.leader, ()),
            (self.pods, ("state",)),
            (self.warming, ()),
            (self.gates, ("reason",)),
        ]

    def count_pods(self, pods: Sequence[Progress]) -> None:
        states = ["warm" if p.is_settled else "warming" if p.up_since else "starting" for p in pods]
        for state in ("starting", "warming", "warm"):
            self.pods.labels(state).set(states.count(state))
