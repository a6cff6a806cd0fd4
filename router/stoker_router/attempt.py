"""One try of a call on one replica."""

from dataclasses import dataclass

from stoker.placement.bookings import Placement
from stoker_router.call import Call
from stoker_router.errors import RouterError
from stoker_router.exchange import Exchange
from stoker_router.pool import Target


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

    def failure(self) -> RouterError:
        error, status = self.exchange.error, self.exchange.outcome
        code = "replica_timeout" if status == 504 else "replica_failed"
        return RouterError(status, code, f"the replica {error}", self.routing_headers)
