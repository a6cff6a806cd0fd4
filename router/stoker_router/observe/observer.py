"""Everything that watches a request without changing it."""

import logging
from time import monotonic
from typing import TYPE_CHECKING

from stoker.engine.upstream import ShortageError
from stoker.errors import StokerError
from stoker.misses.causes import split
from stoker.prompts.media import MediaKey
from stoker.runtime.tasks import Tasks
from stoker.wire.usage import Usage
from stoker_router.handoff.kept import KeptRequests
from stoker_router.metrics import Metrics
from stoker_router.observe.adapters import count_for_adapter
from stoker_router.observe.learner import Learner
from stoker_router.observe.meter import Meter
from stoker_router.observe.pools import count_for_pool
from stoker_router.observe.sampler import Sampler
from stoker_router.proxy.attempt import Attempt
from stoker_router.settings import Settings

if TYPE_CHECKING:
    from stoker_router.observe.traces import Traces

log = logging.getLogger(__name__)

_FAILURES_LOGGED_IN_A_SECOND = 20


class Observer:
    """Turns attempts into metrics, log lines and traces."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        learner: Learner | None,
        kept: KeptRequests,
        meter: Meter,
        tasks: Tasks,
    ) -> None:
        self.traces = _traces(settings)
        self._logs_all = settings.access_log
        self._metrics = metrics
        self._learner = learner
        self._kept = kept
        self._meter = meter
        self._sampler = Sampler(tasks)
        self._second = self._logged = 0

    def answered(self, attempt: Attempt) -> None:
        """At the first output, while the body is still at hand."""
        call, endpoint = attempt.call, attempt.endpoint
        if attempt.lease.key:
            attempt.recall = call.model.account.history.recall(attempt.lease.key)
        if call.constraint:
            self._metrics.count_schema(call.model.name, call.constraint.name)
            if not endpoint.note_compiled(call.constraint.digest):
                endpoint.metrics.cold_grammars.inc()
        self._kept.keep(attempt)
        if call.is_continuation:
            return
        try:
            if self._learner:
                self._learner.served(attempt)
            self._sampler.offer(attempt)
        except Exception:  # these read the client's fields, and must not cost it its answer
            log.exception("a request could not be examined")

    def closed(self, attempt: Attempt, usage: Usage | None, retried: bool) -> None:
        call, endpoint, now = attempt.call, attempt.endpoint, monotonic()
        outcome = attempt.exchange.outcome
        account, first = call.model.account, attempt.first_token_at
        if outcome < 400 and call.api.computes:
            account.total_time(call.kind).observe(now - call.arrived)
            if first and usage and usage.answer > 1:
                account.inter_token(call.kind).observe((now - first) / (usage.answer - 1))
        if call.is_continuation:
            first = None  # the client had its first token long ago
        if not retried:
            if call.api.computes:
                self._meter.count(attempt, usage)
            if call.adapter:
                count_for_adapter(self._metrics, attempt, usage, now)
            tenant = call.tenant.metrics
            tenant.requests("ok" if outcome < 400 else "left" if outcome == 499 else "failed").inc()
            if first and outcome < 400:
                tenant.first_token().observe(first - call.arrived)
        if usage:
            call.tenant.metrics.count_tokens(usage)
            self._count_causes(attempt, usage)
            key = attempt.lease.key
            if isinstance(key, MediaKey) and usage.prompt and call.sequences == 1:
                endpoint.rendering.keyer.media_sizes.learn(key, usage.prompt)
        has_reached_replica = not isinstance(attempt.exchange.error, ShortageError)
        if call.pools and has_reached_replica:
            count_for_pool(self._metrics, attempt, usage, now)
        if outcome >= 400:
            endpoint = attempt.at_fault
        # A replica that has left has taken its series with it.
        if call.model.pool.has(endpoint.replica) and has_reached_replica:
            metrics = endpoint.metrics
            if retried:
                metrics.retries.inc()
            else:
                metrics.requests(call.api.path, attempt.lease.choice.reason).inc()
            if outcome >= 400:
                metrics.errors(outcome).inc()
            elif first:
                metrics.first_token(call.kind).observe(first - call.arrived)
            if usage:
                metrics.count_tokens(usage)
        if self._logs_all or (outcome >= 500 and self._may_log(now)):
            level = logging.WARNING if outcome >= 500 else logging.INFO
            fields = _fields(attempt, outcome, usage, retried, now)
            log.log(level, "request", extra={"fields": fields})
        if self.traces and self.traces.wants(attempt):
            fields = _fields(attempt, outcome, usage, retried, now)
            self.traces.record(attempt, fields, failed=outcome >= 500)

    def _count_causes(self, attempt: Attempt, usage: Usage) -> None:
        choice, recall = attempt.lease.choice, attempt.recall
        account = attempt.call.model.account
        account.history.grow(usage.answer)
        if usage.cached is None:
            return
        elsewhere = choice.most_cached if choice.used_index else recall.pooled
        lost = max(recall.lost, min(choice.cached_out_of_reach, recall.seen))
        turn, pacer = attempt.lease.turn, attempt.call.model.pacer
        is_agent = turn is not None and pacer.is_agent(turn.gap, choice.replica)
        reaches = usage.cached, choice.cached, elsewhere, lost, recall.seen
        tokens = split(usage.prompt, *reaches, overflows=is_agent and account.overflows)
        account.count(choice.replica.name, tokens, recall)

    def _may_log(self, now: float) -> bool:
        if int(now) != self._second:
            self._second, self._logged = int(now), 0
        self._logged += 1
        return self._logged <= _FAILURES_LOGGED_IN_A_SECOND


def _fields(
    attempt: Attempt, outcome: int, usage: Usage | None, retried: bool, now: float
) -> dict[str, str | float]:
    call, first = attempt.call, attempt.first_token_at
    fields = {
        "id": attempt.request_id,
        "client_id": call.client_id[:128].decode(errors="replace") or None,
        "tenant": call.tenant.metrics.name,
        "route": call.api.path,
        "model": call.model.name,
        "adapter": call.adapter[:128] or None,
        "replica": attempt.endpoint.replica.name,
        "decode": attempt.lease.decoder and attempt.lease.decoder.name,
        "reason": str(attempt.lease.choice.reason),
        "status": outcome,
        "retried": retried or None,
        "first_token_ms": first and round((first - call.arrived) * 1000),
        "ms": round((now - call.arrived) * 1000),
        "prompt_tokens": usage.prompt if usage else None,
        "cached_tokens": usage.cached if usage else None,
        "answer_tokens": usage.answer if usage else None,
    }
    return {name: value for name, value in fields.items() if isinstance(value, str | int | float)}


def _traces(settings: Settings) -> "Traces | None":
    if not settings.otlp_traces_endpoint:
        return None
    try:
        from stoker_router.observe.traces import Traces
    except ImportError:
        raise StokerError(
            "traces need the extra: pip install '.[telemetry]' in Stoker's folder"
        ) from None
    return Traces(settings.otlp_traces_endpoint, settings.trace_ratio)
