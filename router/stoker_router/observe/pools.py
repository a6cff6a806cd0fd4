"""The figures by which the pools of a split are compared."""

from stoker.wire.usage import Usage
from stoker_router.metrics import Metrics
from stoker_router.proxy.attempt import Attempt


def count_for_pool(metrics: Metrics, attempt: Attempt, usage: Usage | None, now: float) -> None:
    """Every try counts, or a retry in a sound pool would hide a broken one's failures."""
    call, outcome, first = attempt.call, attempt.exchange.outcome, attempt.first_token_at
    labels = call.model.name, attempt.lease.replica.capabilities.pool
    metrics.pool_requests.labels(*labels, outcome_name(outcome)).inc()
    if outcome >= 400 or call.is_continuation or not call.api.computes:
        return
    metrics.pool_time.labels(*labels).observe(now - call.arrived)
    if first:
        metrics.pool_first_token.labels(*labels).observe(first - call.arrived)
    if usage:
        for kind, tokens in tokens_by_kind(usage).items():
            metrics.pool_tokens.labels(*labels, kind).inc(tokens)


def tokens_by_kind(usage: Usage) -> dict[str, int]:
    cached = min(usage.cached or 0, usage.prompt)
    return {"cached": cached, "uncached": usage.prompt - cached, "answer": usage.answer}


def outcome_name(status: int) -> str:
    if status < 400:
        return "ok"
    return "left" if status == 499 else "invalid" if status < 429 else "failed"
