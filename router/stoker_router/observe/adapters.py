"""Each adapter's metrics."""

from stoker.wire.usage import Usage
from stoker_router.metrics import Metrics
from stoker_router.observe.pools import outcome_name, tokens_by_kind
from stoker_router.proxy.attempt import Attempt


def count_for_adapter(metrics: Metrics, attempt: Attempt, usage: Usage | None, now: float) -> None:
    """For a call's last attempt."""
    call, outcome, first = attempt.call, attempt.exchange.outcome, attempt.first_token_at
    identity = attempt.endpoint.worker.identity
    # Only a name that an engine lists is kept, since a client may send any.
    is_listed = identity is not None and call.adapter in identity.cards
    labels = call.model.name, metrics.adapter_label(call.adapter, is_listed)
    metrics.adapter_requests.labels(*labels, outcome_name(outcome)).inc()
    if first and outcome < 400 and not call.is_continuation:
        metrics.adapter_first_token.labels(*labels).observe(first - call.arrived)
    if usage:
        for kind, tokens in tokens_by_kind(usage).items():
            metrics.adapter_tokens.labels(*labels, kind).inc(tokens)
