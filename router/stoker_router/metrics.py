"""Prometheus metrics. Labels come from the fleet and from fixed lists, never from a request."""

from collections.abc import Callable, Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stoker.placement.placer import Placer, Replica
from stoker.wire.usage import Usage

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_OF_REPLICA = ("model", "replica")


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.labelled: list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = []
        counter, gauge = self._counter, self._gauge
        self.requests = counter(
            "requests", "Requests that a replica answered last.", *_OF_REPLICA, "route", "reason"
        )
        self.errors = counter(
            "errors",
            "Failed tries, by status: errors inside a stream too, and 499 for a client that left.",
            *_OF_REPLICA,
            "status",
        )
        self.retries = counter("retries", "Tries given up for another replica.", *_OF_REPLICA)
        self.grammar_failures = counter(
            "grammar_failures", "Grammars that the replica could not compile.", *_OF_REPLICA
        )
        self.rejected = counter("rejected", "Requests that the router refused itself.", "code")
        self.keys = counter(
            "keys", "Requests by what was hashed: tokens, text or none.", "model", "kind"
        )
        self.prompt_tokens = counter(
            "prompt_tokens", "Prompt tokens as the engine counts them.", *_OF_REPLICA
        )
        self.cached_tokens = counter(
            "cached_tokens",
            "Prompt tokens that the engine found cached. Absent without --enable-cache-report.",
            *_OF_REPLICA,
        )
        self.first_token = Histogram(
            "stoker_first_token_seconds",
            "From a request's arrival to its first output, for streams that succeed.",
            _OF_REPLICA,
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.labelled.append((self.first_token, _OF_REPLICA))
        self.up = gauge("replica_up", "1 while the replica gets traffic.", *_OF_REPLICA)
        self.in_flight = gauge("in_flight", "This router's open requests there.", *_OF_REPLICA)
        self.demand = gauge(
            "demand_requests",
            "This router's open requests, smoothed over 15 s. Scale a pool on the sum.",
            "model",
            "pool",
        )
        self.index_blocks = gauge("index_blocks", "Blocks in the cache index.", "model")
        self.kv_batches = counter(
            "kv_event_batches",
            "Batches of KV events: live, replayed, lost or unreadable.",
            *_OF_REPLICA,
            "kind",
        )
        self.peers = gauge("peer_routers", "Other routers heard through Redis.")

    def watch_model(self, model: str, placer: Placer) -> None:
        self.index_blocks.labels(model).set_function(lambda: len(placer.index))

    def forget(self, **labels: str) -> None:
        """Drop the series of a replica or a model that has gone."""
        for metric, names in self.labelled:
            if labels.keys() <= set(names):
                metric.remove_by_labels(labels)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        counter = Counter(f"stoker_{name}", text, labels, registry=self.registry)
        self.labelled.append((counter, labels))
        return counter

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        gauge = Gauge(f"stoker_{name}", text, labels, registry=self.registry)
        self.labelled.append((gauge, labels))
        return gauge


def children(counter: Counter, labels: Iterable[str]) -> Callable[..., Counter]:
    """`counter.labels` with some labels given, at a tenth of the cost of each call."""
    return cache(lambda *more: counter.labels(*labels, *more))


class ReplicaMetrics:
    def __init__(self, metrics: Metrics, model: str, replica: Replica) -> None:
        labels = model, replica.name
        self.requests = children(metrics.requests, labels)
        self.errors = children(metrics.errors, labels)
        self.kv_batches = children(metrics.kv_batches, labels)
        self.retries = metrics.retries.labels(*labels)
        self.grammar_failures = metrics.grammar_failures.labels(*labels)
        self.first_token = metrics.first_token.labels(*labels)
        self._prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self._cached_tokens = children(metrics.cached_tokens, labels)
        metrics.up.labels(*labels).set_function(lambda: replica.usable)
        metrics.in_flight.labels(*labels).set_function(lambda: replica.own_active)

    def count_tokens(self, usage: Usage) -> None:
        self._prompt_tokens.inc(usage.prompt)
        if usage.cached is not None:
            self._cached_tokens().inc(usage.cached)
