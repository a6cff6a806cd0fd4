"""Prometheus metrics. Labels come from the fleet and from bounded lists, never from a request."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from operator import truediv
from typing import TypeVar

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector

from stoker.runtime.counter import Counter
from stoker.runtime.service import lag_histogram
from stoker.scheduling.pacing import Pacer
from stoker.scheduling.pool import Pool
from stoker.scheduling.queue import FairQueue
from stoker.scheduling.replica import Replica
from stoker.wire.usage import Usage

M = TypeVar("M", Counter, Gauge, Histogram)

#: No registered name has parentheses.
INLINE, OTHER = "(inline)", "(other)"
_MOST_SCHEMA_LABELS, _MOST_ADAPTER_LABELS = 200, 1000
_MOST_TENANT_LABELS, _MOST_ANONYMOUS_LABELS = 1000, 32
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_STEP_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_OF_REPLICA = ("model", "replica")


class Metrics:
    """Every metric of one router, in a registry of its own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.loop_lag = lag_histogram(self.registry)
        self.labelled: list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = [
            (self.loop_lag, ())
        ]
        self._schema_labels = {INLINE}
        self._adapter_labels: set[str] = set()
        self.tenants: dict[str, TenantMetrics] = {}
        self._of_requests()
        self._of_tenants()
        self._of_caches()
        self._of_pacing()
        self._of_load()
        self._of_models()
        self._of_splits()
        self._of_roles()
        self._of_handoffs()
        self._of_schemas()
        self._of_adapters()

    def _of_requests(self) -> None:
        counter, histogram = self._counter, self._histogram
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
        self.resumed = counter("resumed_streams", "Streams continued after a failure.", "model")
        self.rejected = counter("rejected", "Requests that the router refused itself.", "code")
        self.first_token = histogram(
            "first_token_seconds",
            "From arrival to first output, for streams that succeed. "
            "The kind is plain, structured or tools.",
            _SECONDS,
            *_OF_REPLICA,
            "kind",
        )
        self.inter_token = histogram(
            "inter_token_seconds",
            "Each such stream's mean time between tokens.",
            _STEP_SECONDS,
            "model",
            "kind",
        )
        self.total_time = histogram(
            "request_seconds", "From arrival to the end of an answer.", _SECONDS, "model", "kind"
        )

    def _of_tenants(self) -> None:
        counter, gauge = self._counter, self._gauge
        self.tenant_requests = counter(
            "tenant_requests",
            "By outcome: ok, failed, left, shed from the queue, or limited by its rate.",
            "tenant",
            "outcome",
        )
        self.tenant_tokens = counter(
            "tenant_tokens", "By kind: cached, uncached or answer.", "tenant", "kind"
        )
        self.usage_tokens = counter(
            "usage_tokens",
            "What the ledger is given, each second. By kind: cached, uncached or answer.",
            "tenant",
            "model",
            "kind",
        )
        self.ledger_up = gauge("ledger_up", "0 while usage cannot be written to Redis.")
        self.tenant_first_token = self._histogram(
            "tenant_first_token_seconds", "From arrival, for streams.", _SECONDS, "tenant"
        )
        self.tenant_waiting = gauge("tenant_waiting_requests", "In the router's queue.", "tenant")
        self.queue_requests = gauge("queue_requests", "Requests that wait in the router.", "model")
        self.queue_bytes = gauge("queue_bytes", "Their size, with that of held turns.", "model")
        self.queue_wait = self._histogram(
            "queue_wait_seconds", "Of requests that waited, and then went on.", _SECONDS, "model"
        )
        self.keys_file_ok = gauge("keys_file_ok", "0 while the keys file cannot be used.")

    def _of_caches(self) -> None:
        counter, gauge = self._counter, self._gauge
        self.prompt_tokens = counter(
            "prompt_tokens", "Prompt tokens as the engine counts them.", *_OF_REPLICA
        )
        self.cached_tokens = counter(
            "cached_tokens",
            "Prompt tokens that the engine found cached. Absent without --enable-cache-report.",
            *_OF_REPLICA,
        )
        self.causes = counter(
            "tokens_by_cause",
            "Prompt tokens of answers that report their cache: cached, or why not.",
            "model",
            "cause",
        )
        self.reachable = counter(
            "reachable_tokens",
            "Of those, an estimate of the hits with one pooled cache, or with doubled caches.",
            "model",
            "cache",
        )
        self.broken = counter(
            "broken_prefix_tokens",
            "Of the new ones, an estimate of those that a prefix breaker cost.",
            "model",
            "breaker",
        )
        self.keys = counter(
            "keys",
            "Requests by what was hashed: tokens, approximate, text or none.",
            "model",
            "kind",
        )
        self.token_checks = counter(
            "token_checks",
            "Requests whose ids were compared with the engine's: same or different.",
            "model",
            "result",
        )
        self.cache_fill = gauge(
            "cache_fill_ratio", "The share of its cache that is believed full.", *_OF_REPLICA
        )
        self.index_blocks = gauge("index_blocks", "Blocks in the cache index.", "model")
        self.kv_batches = counter(
            "kv_event_batches",
            "Batches of KV events: live, replayed, lost or unreadable.",
            *_OF_REPLICA,
            "kind",
        )

    def _of_pacing(self) -> None:
        gauge = self._gauge
        self.working_set = gauge(
            "working_set_tokens", "The histories of the agents that run there.", *_OF_REPLICA
        )
        self.cache_capacity = gauge(
            "cache_capacity_tokens", "What its cache holds, with its host tier.", *_OF_REPLICA
        )
        self.held_turns = gauge("held_turns", "Agents' turns that wait for cache.", "model")
        self.hold_time = self._histogram(
            "hold_seconds", "The wait of the turns that were held.", _SECONDS, "model"
        )

    def _of_load(self) -> None:
        gauge = self._gauge
        self.up = gauge("replica_up", "1 while the replica gets traffic.", *_OF_REPLICA)
        self.serving = gauge("replicas_serving", "How many get traffic.", "model")
        self.in_flight = gauge("in_flight", "This router's open requests there.", *_OF_REPLICA)
        self.queued = gauge(
            "queued_tokens", "Their uncached tokens that wait for prefill.", *_OF_REPLICA
        )
        self.demand = gauge(
            "demand_requests",
            "This router's open, waiting and held requests, smoothed over 15 s. Scale on the sum.",
            "model",
            "pool",
        )
        self.peers = gauge("peer_routers", "Other routers heard through Redis.")

    def _of_models(self) -> None:
        gauge = self._gauge
        self.models_file_ok = gauge("models_file_ok", "0 while the models file cannot be used.")
        self.fallbacks = self._counter(
            "fallbacks", "Requests that went to a model's fallback.", "model", "fallback"
        )
        self.asleep = gauge(
            "model_asleep",
            "1 while a declared model has no replica, until it has been wanted for its whole wait.",
            "model",
        )
        self.waking = gauge("waking_requests", "Requests that wait for a first replica.", "model")
        self.wake_wait = self._histogram(
            "wake_wait_seconds", "Of those that waited for one, and went on.", _SECONDS, "model"
        )

    def _of_splits(self) -> None:
        counter, histogram, labels = self._counter, self._histogram, ("model", "pool")
        self.pool_share = self._gauge("pool_share", "A pool's weight in a split, of 1.", *labels)
        self.pool_requests = counter(
            "pool_requests",
            "Tries in a pool of a split, by outcome: ok, failed, invalid or left.",
            *labels,
            "outcome",
        )
        self.pool_tokens = counter(
            "pool_tokens", "Their tokens, by kind: cached, uncached or answer.", *labels, "kind"
        )
        self.pool_first_token = histogram(
            "pool_first_token_seconds", "From arrival, for such streams.", _SECONDS, *labels
        )
        self.pool_time = histogram(
            "pool_request_seconds", "From arrival to the end of such an answer.", _SECONDS, *labels
        )

    def _of_roles(self) -> None:
        gauge, labels = self._gauge, ("model", "role")
        self.role_replicas = gauge(
            "role_replicas", "Healthy replicas by role: prefill, decode or both.", *labels
        )
        self.role_requests = gauge("role_requests", "This router's open requests there.", *labels)
        self.role_memory = gauge(
            "role_memory_ratio", "The share of their KV memory that requests hold.", *labels
        )
        self.transfers = gauge(
            "transfers",
            "Prompts on prefill replicas: waiting for room on the decode side, or sending.",
            "model",
            "stage",
        )
        self.transfer_time = gauge(
            "transfer_seconds", "The slowest of the prefill replicas' latest transfers.", "model"
        )

    def _of_handoffs(self) -> None:
        self.moved = self._counter(
            "handoff_conversations",
            "Conversations moved to another replica, by why: drain, crash or balance.",
            "model",
            "why",
        )
        self.copied_tokens = self._counter(
            "handoff_tokens", "Tokens that replicas computed for such copies.", "model"
        )
        self.kept_bytes = self._gauge("handoff_kept_bytes", "Of the requests kept for copying.")

    def _of_schemas(self) -> None:
        counter, gauge = self._counter, self._gauge
        self.schema_uses = counter(
            "schema_requests",
            f"Constrained requests. Names past the first {_MOST_SCHEMA_LABELS} are {OTHER}.",
            "model",
            "schema",
        )
        self.output_failures = counter(
            "output_failures",
            "Answers that /v1/structured found unusable.",
            "model",
            "schema",
            "code",
        )
        self.cold_grammars = counter(
            "cold_grammars",
            "Requests whose grammar this router had not seen served or warmed there.",
            *_OF_REPLICA,
        )
        self.grammar_failures = counter(
            "grammar_failures", "Grammars that the replica could not compile.", *_OF_REPLICA
        )
        self.quarantined = gauge("quarantined_schemas", "Grammars in quarantine.")
        self.registry_up = gauge("registry_up", "1 while the registry's store answers.")

    def _of_adapters(self) -> None:
        labels = "model", "adapter"
        self.adapter_requests = self._counter(
            "adapter_requests",
            "By outcome: ok, invalid, left or failed. A name that no engine has listed, or one "
            f"past the first {_MOST_ADAPTER_LABELS}, is {OTHER}.",
            *labels,
            "outcome",
        )
        self.adapter_tokens = self._counter(
            "adapter_tokens", "By kind: cached, uncached or answer.", *labels, "kind"
        )
        self.adapter_first_token = self._histogram(
            "adapter_first_token_seconds", "From arrival, for streams.", _SECONDS, *labels
        )

    def adapter_label(self, name: str, is_listed: bool) -> str:
        if is_listed and len(self._adapter_labels) < _MOST_ADAPTER_LABELS:
            self._adapter_labels.add(name)
        return name if name in self._adapter_labels else OTHER

    def watch_model(self, model: str, pool: Pool, queue: FairQueue, pacer: Pacer) -> None:
        self.held_turns.labels(model).set_function(lambda: len(pacer.held))
        self.hold_time.labels(model)
        self.queue_requests.labels(model).set_function(lambda: len(queue))
        self.queue_bytes.labels(model).set_function(lambda: queue.bytes + pacer.held.bytes)
        self.resumed.labels(model)
        self.index_blocks.labels(model).set_function(lambda: len(pool.index))
        self.serving.labels(model).set_function(lambda: len(pool.serving))

    def of_tenant(self, name: str, is_anonymous: bool) -> "TenantMetrics":
        """An anonymous tenant's name comes from a request, so few of them get series."""
        most = _MOST_ANONYMOUS_LABELS if is_anonymous else _MOST_TENANT_LABELS
        if name not in self.tenants and len(self.tenants) >= most:
            name = OTHER
        if name not in self.tenants:
            self.tenants[name] = TenantMetrics(self, name)
        return self.tenants[name]

    def count_schema(self, model: str, schema: str) -> None:
        self.schema_uses.labels(model, self._schema_label(schema)).inc()

    def count_output_failure(self, model: str, schema: str, code: str) -> None:
        self.output_failures.labels(model, self._schema_label(schema), code).inc()

    def forget(self, **labels: str) -> None:
        """Drop the series of a replica or a model that has gone."""
        for metric, names in self.labelled:
            if labels.keys() <= set(names):
                metric.remove_by_labels(labels)

    def _schema_label(self, schema: str) -> str:
        if len(self._schema_labels) <= _MOST_SCHEMA_LABELS:
            self._schema_labels.add(schema)
        return schema if schema in self._schema_labels else OTHER

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return self._listed(Counter(f"stoker_{name}", text, labels, registry=None), labels)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return self._listed(Gauge(f"stoker_{name}", text, labels, registry=None), labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
        made = Histogram(f"stoker_{name}", text, labels, buckets=buckets, registry=None)
        return self._listed(made, labels)

    def _listed(self, metric: M, labels: tuple[str, ...]) -> M:
        self.registry.register(metric)
        self.labelled.append((metric, labels))
        return metric


def children(metric: M, labels: Iterable[str]) -> Callable[..., M]:
    """`metric.labels` with some labels given, at a tenth of the cost of each call."""
    return cache(lambda *more: metric.labels(*labels, *more))


class TenantMetrics:
    """One tenant's series. There are none until it has sent a request."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.name = name
        self.requests = children(metrics.tenant_requests, [name])
        self._of_kind = children(metrics.tenant_tokens, [name])
        self.first_token = children(metrics.tenant_first_token, [name])
        self.waiting = children(metrics.tenant_waiting, [name])

    def count_tokens(self, usage: Usage) -> None:
        cached = min(usage.cached or 0, usage.prompt)
        of_cached, of_uncached, of_answer = self._tokens
        of_cached.inc(cached)
        of_uncached.inc(usage.prompt - cached)
        of_answer.inc(usage.answer)

    @cached_property
    def _tokens(self) -> list[Counter]:
        self.waiting()  # so that a tenant that has never waited shows a zero
        return [self._of_kind(kind) for kind in ("cached", "uncached", "answer")]


class ReplicaMetrics:
    """One replica's series."""

    def __init__(
        self, metrics: Metrics, model: str, pool: Pool, pacer: Pacer, replica: Replica
    ) -> None:
        labels = model, replica.name
        self.requests = children(metrics.requests, labels)
        self.errors = children(metrics.errors, labels)
        self.kv_batches = children(metrics.kv_batches, labels)
        self.first_token = children(metrics.first_token, labels)
        self.retries = metrics.retries.labels(*labels)
        self.cold_grammars = metrics.cold_grammars.labels(*labels)
        self.grammar_failures = metrics.grammar_failures.labels(*labels)
        self._prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self._cached_tokens = children(metrics.cached_tokens, labels)
        metrics.up.labels(*labels).set_function(lambda: replica.is_serving)
        metrics.in_flight.labels(*labels).set_function(lambda: replica.own_in_flight)
        metrics.queued.labels(*labels).set_function(lambda: replica.own_queued_tokens)
        metrics.working_set.labels(*labels).set_function(lambda: pacer.tokens_on(replica))
        metrics.cache_capacity.labels(*labels).set_function(lambda: pacer.capacity_of(replica))
        fill = metrics.cache_fill.labels(*labels)
        fill.set_function(lambda: truediv(*pool.index.fill(replica.bit)))

    def count_tokens(self, usage: Usage) -> None:
        self._prompt_tokens.inc(usage.prompt)
        if usage.cached is not None:
            self._cached_tokens().inc(usage.cached)
