"""Give the client a replica's stream, no faster than the client reads."""

from collections.abc import Callable
from functools import partial

from stoker_router.http.exchange import Exchange
from stoker_router.http.server import Client


async def stream_through(
    client: Client, exchange: Exchange, lines: bytes, change: Callable[[bytes], bytes] | None = None
) -> None:
    """`lines` are the headers, unless the stream has begun. `change` rewrites whole events."""
    if not exchange.ended and exchange.connection:
        # From here on, events go from the upstream's callback straight to the client's socket.
        client.follow(exchange.connection.transport)
        exchange.sink = partial(_send_changed, client, change) if change else client.stream
        exchange.when_ended = client.forget_source
    held = exchange.take_held()
    held = change(held) if change else held
    if not client.is_streaming:
        unbuffered = b"" if b"x-accel-buffering:" in lines else b"x-accel-buffering: no\r\n"
        client.start_stream(lines + unbuffered, held)
    elif held:
        client.stream(held)
    if not exchange.ended:
        await exchange.changed()


def _send_changed(client: Client, change: Callable[[bytes], bytes], events: bytes) -> None:
    if data := change(events):
        client.stream(data)
