"""The tokens that a call counts against its tenant's limit."""

from time import monotonic

from stoker.wire.usage import Usage
from stoker_router.http.exchange import CLIENT_LEFT
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.call import Call

#: Stands in for an answer whose length the request does not limit and the engine does not report.
_UNKNOWN_ANSWER_TOKENS = 1024
#: Clients give generous limits and rarely reach them. Charging more in advance would bound an
#: overdraft more tightly, and would refuse more tenants that are well within their limits.
_MOST_ANSWER_IN_ADVANCE = 4096


def advance_charge(call: Call) -> int:
    """Answers in flight count, or a burst could overdraw the limit many times."""
    answer = call.answer_limit
    if answer is None:
        answer = round(call.model.pool.typical_answer)
    return call.prompt_tokens + call.sequences * min(answer, _MOST_ANSWER_IN_ADVANCE)


def final_charge(attempt: Attempt, usage: Usage | None) -> int:
    """Where the engine has not said, the time that the request ran stands in."""
    call, outcome = attempt.call, attempt.exchange.outcome
    if usage and outcome != CLIENT_LEFT:
        return usage.prompt + usage.answer
    if outcome == 200:  # such as a response that is made in the background
        return call.prompt_tokens + call.sequences * (call.answer_limit or _UNKNOWN_ANSWER_TOKENS)
    if outcome != CLIENT_LEFT:
        return 0  # a tenant does not pay for the fleet's failures, even in mid-answer
    rates, lease = call.model.pool.estimates.rates, attempt.lease
    step = rates.base + rates.step * (lease.replica.in_flight + 1)
    written = int((monotonic() - (attempt.first_token_at or lease.granted_at)) / step)
    limit = written if call.answer_limit is None else call.answer_limit
    return call.prompt_tokens + call.sequences * min(written, limit)
