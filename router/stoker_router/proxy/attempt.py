"""One try of a call on one replica."""

from dataclasses import dataclass
from time import monotonic

from stoker.scheduling.bookings import Placement
from stoker.wire.usage import Usage
from stoker_router.fleet.pool import Target
from stoker_router.http.errors import RouterError
from stoker_router.proxy.call import Call
from stoker_router.proxy.exchange import Exchange

_UNKNOWN_ANSWER_TOKENS = 1024


@dataclass(slots=True)
class Attempt:
    call: Call
    target: Target
    placement: Placement
    exchange: Exchange
    placed_at: float
    request_id: str | None = None
    first_token_at: float | None = None
    is_closed: bool = False

    @property
    def routing_headers(self) -> bytes:
        name, reason = self.placement.replica.name, self.placement.reason
        return f"x-stoker-replica: {name}\r\nx-stoker-reason: {reason}\r\n".encode()

    def tokens_used(self, usage: Usage | None) -> int:
        """What its tenant pays. Where the engine has not said, the time that it ran stands in."""
        call, outcome = self.call, self.exchange.outcome
        if usage and outcome != 499:
            return usage.prompt + usage.answer
        if outcome == 200:  # such as a response that is made in the background
            return call.charged + call.width * (call.answer_limit or _UNKNOWN_ANSWER_TOKENS)
        if outcome != 499:
            return 0
        rates = call.pool.placer.conditions.rates
        step = rates.base + rates.step * self.target.replica.active
        written = int((monotonic() - (self.first_token_at or self.placed_at)) / step)
        limit = written if call.answer_limit is None else call.answer_limit
        return call.charged + call.width * min(written, limit)

    def failure(self) -> RouterError:
        error, status = self.exchange.error, self.exchange.outcome
        code = "replica_timeout" if status == 504 else "replica_failed"
        return RouterError(status, code, f"the replica {error}", self.routing_headers)
