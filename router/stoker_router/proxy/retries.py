"""Whether a request that has failed gets another try."""

from stoker_router.http.upstream import UnreachableError
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.call import Call
from stoker_router.proxy.exchange import Exchange, SilenceError

_WORTH_ANOTHER_REPLICA = frozenset({429, 500, 502, 503, 504})
# A request that has seen two replicas die may be what killed them.
_MOST_DEATHS = 2
# Retries of refusals are kept to a fifth of the traffic, so that they cannot feed overload.
_BUDGET_SHARE, _BUDGET_BURST = 0.2, 100.0


def is_retryable(exchange: Exchange) -> bool:
    if isinstance(exchange.error, SilenceError):
        return False  # the request has used up its time
    return exchange.outcome in _WORTH_ANOTHER_REPLICA and exchange.failed_before_output


class Retries:
    def __init__(self, most: int) -> None:
        self._most = most
        self._budget = _BUDGET_BURST

    def earn(self) -> None:
        self._budget = min(self._budget + _BUDGET_SHARE, _BUDGET_BURST)

    async def allow(self, failed: Attempt) -> bool:
        """Also notes the failure on the call."""
        call, error = failed.call, failed.exchange.error
        if isinstance(error, UnreachableError):
            return True  # it was never sent, and that replica is now out
        if error:
            call.lost_on.append(failed.target)
        else:
            call.refused_by.append(failed.target.replica.name)
        if len(call.lost_on) + len(call.refused_by) > self._most:
            return False
        if error:
            return len(call.lost_on) < _MOST_DEATHS or await _deaths(call) < _MOST_DEATHS
        allowed = self._budget >= 1
        self._budget -= allowed
        return allowed


async def _deaths(call: Call) -> int:
    """A connection that was only reset is no death, and nor is a pod that was deleted."""
    workers = {target.worker: target for target in call.lost_on if not target.worker.is_leaving}
    return sum([not (t.replica.usable and await w.answers()) for w, t in workers.items()])
