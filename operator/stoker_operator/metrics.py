"""The operator's Prometheus metrics."""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stoker.runtime.service import lag_histogram
from stoker_operator.pods import gates
from stoker_operator.warming.context import Listener
from stoker_operator.warming.progress import Progress

log = logging.getLogger(__name__)


class Metrics(Listener):
    """What the operator serves at `/metrics`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.loop_lag = lag_histogram(registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"stoker_{name}", text, labels, registry=registry)

        self.leader = gauge("operator_leader", "1 on the operator that holds the Lease.")
        self.pods = gauge("warming_pods", "Pods by state: starting, warming or warm.", "state")
        self.closed_gates = gauge("gates_closed", "Pods whose gate is closed.")
        self.problems = gauge("registry_problems", "Problems in the SchemaRegistries' status.")
        self.gates = Counter(
            "stoker_gates_opened",
            "Gates opened, by reason: Warm or DeadlineExceeded.",
            ["reason"],
            registry=registry,
        )
        self.warming = Histogram(
            "stoker_warming_seconds",
            "The time to warm an engine, after a start or a flush.",
            buckets=(0.5, 1, 2, 5, 10, 20, 40, 60, 120, 300, 600),
            registry=registry,
        )
        self.compiling = Histogram(
            "stoker_grammar_compile_seconds",
            "The time of each request that warms a grammar. The engine exports no such figure.",
            ["model"],
            buckets=(0.02, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60),
            registry=registry,
        )
        for reason in (gates.WARM, gates.DEADLINE_EXCEEDED):
            self.gates.labels(reason)
        self.labelled: list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = [
            (self.loop_lag, ()),
            (self.leader, ()),
            (self.pods, ("state",)),
            (self.closed_gates, ()),
            (self.problems, ()),
            (self.gates, ("reason",)),
            (self.warming, ()),
            (self.compiling, ("model",)),
        ]

    def finished(self, name: str, progress: Progress, seconds: float) -> None:
        log.info("warmed %s in %.1f s: %s", name, seconds, progress.summary)
        self.warming.observe(seconds)

    def compiled(self, model: str, seconds: float) -> None:
        self.compiling.labels(model).observe(seconds)

    def count_pods(self, pods: Sequence[Progress]) -> None:
        states = [
            "warm" if p.is_finished else "warming" if p.up_since else "starting" for p in pods
        ]
        for state in ("starting", "warming", "warm"):
            self.pods.labels(state).set(states.count(state))

    def stand_by(self) -> None:
        self.pods.clear()
        self.closed_gates.set(0)
        self.problems.set(0)
