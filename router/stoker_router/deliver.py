"""Give the client what a replica sends, byte for byte and no faster than the client reads."""

from collections.abc import Callable
from functools import partial

from stoker_router import headers
from stoker_router.attempt import Attempt
from stoker_router.errors import Response
from stoker_router.exchange import Exchange
from stoker_router.front import Client


async def deliver(client: Client, attempt: Attempt) -> Response | None:
    exchange = attempt.exchange
    if exchange.error and not exchange.has_output:
        raise attempt.failure()
    lines = headers.for_client(exchange.headers) + attempt.routing_headers
    if exchange.scanner is None:
        return Response(exchange.status, lines, exchange.held())
    await stream_through(client, exchange, lines)
    if exchange.error:
        client.stream(attempt.failure().event(attempt.call.api.shape))
    return None


async def stream_through(
    client: Client, exchange: Exchange, lines: bytes, change: Callable[[bytes], bytes] | None = None
) -> None:
    """`change` rewrites whole events."""
    if b"x-accel-buffering:" not in lines:
        lines += b"x-accel-buffering: no\r\n"
    if not exchange.ended and exchange.connection:
        # From here on, events go from the upstream's callback straight to the client's socket.
        client.source = exchange.connection.transport
        exchange.sink = partial(_send_changed, client, change) if change else client.stream
        exchange.when_ended = client.forget_source
    held = exchange.take_held()
    client.start_stream(lines, change(held) if change else held)
    if not exchange.ended:
        await exchange.changed()


def _send_changed(client: Client, change: Callable[[bytes], bytes], events: bytes) -> None:
    if data := change(events):
        client.stream(data)
