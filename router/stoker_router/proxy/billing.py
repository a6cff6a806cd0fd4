"""The tokens that a call costs its tenant, in its rate limit and in the ledger."""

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


def final_charge(attempt: Attempt, reported: Usage | None) -> int:
    usage, _ = used(attempt, reported)
    return usage.prompt + usage.answer if usage else 0


def used(attempt: Attempt, reported: Usage | None) -> tuple[Usage | None, bool]:
    """What a call's last attempt says that the call used, and whether that is an estimate.

    None if it failed: a tenant does not pay for the fleet's failures, even in mid-answer.
    """
    history, outcome = attempt.history, attempt.exchange.outcome
    if reported and (outcome == 200 or history.ended_with):
        usage = reported
    elif history.ended_with:
        return history.ended_with, True
    elif outcome in (200, CLIENT_LEFT):
        usage = Usage(attempt.call.prompt_tokens, None, _estimated_answer(attempt))
    else:
        return None, False
    if moved := min(history.answer_in_prompt, usage.prompt):
        usage = Usage(usage.prompt - moved, usage.cached, usage.answer + moved)
    return usage, not reported or outcome == CLIENT_LEFT


def _estimated_answer(attempt: Attempt) -> int:
    """For a client that has left, the time that its request ran stands in."""
    call = attempt.call
    if attempt.exchange.outcome == 200:  # such as a response that is made in the background
        limit = _UNKNOWN_ANSWER_TOKENS if call.answer_limit is None else call.answer_limit
        return call.sequences * limit
    rates, lease = call.model.pool.estimates.rates, attempt.lease
    step = rates.base + rates.step * (lease.replica.in_flight + 1)
    written = int((monotonic() - (attempt.first_token_at or lease.granted_at)) / step)
    limit = written if call.answer_limit is None else call.answer_limit
    return call.sequences * min(written, limit)
