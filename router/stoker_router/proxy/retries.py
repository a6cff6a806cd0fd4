"""Whether a call that has failed gets another try."""

import re

from stoker.engine.upstream import UnreachableError
from stoker_router.fleet.fleet import Fleet
from stoker_router.fleet.worker import ROUTE_REFUSALS
from stoker_router.http.exchange import AnswerTooLargeError, Exchange, SilenceError
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.missing_adapter import find_adapter, lacks_adapter

_WORTH_ANOTHER_REPLICA = frozenset({429, 500, 502, 503, 504})
_TOO_LONG = re.compile(rb"context length|maximum allowed length")
# A request that has seen two replicas die may be what killed them.
_MOST_DEATHS = 2
# Retries of refusals are kept to a fifth of the traffic, so that they cannot feed overload.
_BUDGET_SHARE, _BUDGET_BURST = 0.2, 100.0


def is_retryable(exchange: Exchange) -> bool:
    if isinstance(exchange.error, SilenceError):
        return False  # the request has used up its time
    return exchange.outcome in _WORTH_ANOTHER_REPLICA and exchange.failed_before_output


class Retries:
    """Finds out whose fault a failure was, and keeps retries within their limits."""

    def __init__(self, fleet: Fleet, most: int) -> None:
        self._fleet = fleet
        self._most = most
        self._budget = _BUDGET_BURST

    def add_to_budget(self) -> None:
        """Call once for each new request."""
        self._budget = min(self._budget + _BUDGET_SHARE, _BUDGET_BURST)

    async def note_if_unfit(self, failed: Attempt) -> bool:
        """Whether the replica could not have served the call at all. Such a try is not counted."""
        exchange, replica = failed.exchange, failed.at_fault.replica
        monitor = self._fleet.monitor_of(failed.at_fault.worker)
        unfit = []
        if isinstance(exchange.error, UnreachableError):
            unfit = [replica.name]
            if monitor:
                monitor.mark_down(str(exchange.error))
        elif exchange.outcome in ROUTE_REFUSALS and failed.call.body and monitor:
            unfit = [replica.name] if await monitor.refuses_route(failed.call.api.path) else []
        elif exchange.outcome == 400 and lacks_adapter(failed):
            return await find_adapter(failed, self._fleet)
        elif exchange.outcome == 400 and _TOO_LONG.search(exchange.held()[:1024]):
            # The router's count was too low, so only a larger context can help.
            unfit = [
                name
                for name, other in failed.call.model.pool.replicas.items()
                if other.capabilities.context_tokens <= replica.capabilities.context_tokens
            ]
        failed.history.unfit += unfit
        return bool(unfit)

    async def count_failure(self, failed: Attempt) -> bool:
        """Returns whether the call may be tried again."""
        if isinstance(failed.exchange.error, AnswerTooLargeError):
            return False
        history, is_lost = failed.history, failed.exchange.error is not None
        if is_lost:
            history.lost_on.append(failed.at_fault)
        elif (decoder := failed.lease.decoder) and failed.exchange.outcome == 500:
            history.failed_pairs.append((failed.lease.replica.name, decoder.name))
        else:
            history.refused_by.append(failed.at_fault.replica.name)
        if len(history.lost_on) + len(history.refused_by) + len(history.failed_pairs) > self._most:
            return False
        if not is_lost:
            allowed = self._budget >= 1
            self._budget -= allowed
            return allowed
        workers = {endpoint.worker: endpoint for endpoint in history.lost_on}.values()
        if len(workers) < _MOST_DEATHS:
            return True
        return sum([await endpoint.has_died() for endpoint in workers]) < _MOST_DEATHS
