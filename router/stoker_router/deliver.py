"""Give the client what a replica sends, byte for byte and no faster than the client reads."""

from stoker_router import headers
from stoker_router.dispatch import Attempt
from stoker_router.errors import Response
from stoker_router.front import Client


async def deliver(client: Client, attempt: Attempt) -> Response | None:
    exchange = attempt.exchange
    if exchange.error and not exchange.has_output:
        raise attempt.failure()
    lines = headers.for_client(exchange.headers) + attempt.routing_headers
    if exchange.scanner is None:
        return Response(exchange.status, lines, exchange.held())
    if b"x-accel-buffering:" not in lines:
        lines += b"x-accel-buffering: no\r\n"
    if not exchange.ended and exchange.connection:
        # From here on, events go from the upstream's callback straight to the client's socket.
        client.source, exchange.sink = exchange.connection.transport, client.stream
        exchange.when_ended = client.forget_source
    client.start_stream(lines, exchange.take_held())
    if not exchange.ended:
        await exchange.changed()
    if exchange.error:
        client.stream(attempt.failure().event(attempt.call.api.shape))
    return None
