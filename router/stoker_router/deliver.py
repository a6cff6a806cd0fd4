"""Give the client what a replica sends, byte for byte and no faster than the client reads."""

import asyncio
from contextlib import suppress

from aiohttp import HttpVersion11, web

from stoker_router import headers
from stoker_router.dispatch import Attempt
from stoker_router.exchange import Exchange

_BUFFER_BYTES = 128 * 1024


async def deliver(request: web.Request, attempt: Attempt, patience: float) -> web.StreamResponse:
    """`patience` is how long a client may leave a full buffer unread."""
    exchange = attempt.exchange
    if exchange.error and not exchange.has_output:
        raise attempt.failure()
    fields = [*headers.for_client(exchange.headers), *attempt.routing_headers.items()]
    if exchange.scanner is None:
        return web.Response(status=exchange.status, headers=fields, body=exchange.held())
    response = web.StreamResponse(headers=fields)
    response.headers["x-accel-buffering"] = "no"
    with suppress(ConnectionError):
        await response.prepare(request)
        await _pump(request, exchange, patience)
        if exchange.error:
            await response.write(attempt.failure().event(attempt.call.api.shape))
    return response


async def _pump(request: web.Request, exchange: Exchange, patience: float) -> None:
    """Events go from the upstream's callback straight to the client's socket. This coroutine
    wakes only at the end, or when the client falls behind.
    """
    client, upstream = request.transport, exchange.connection
    if client is None or upstream is None:
        raise ConnectionResetError
    frame = b"%x\r\n%b\r\n" if request.version >= HttpVersion11 else None

    def write(events: bytes) -> None:
        if client.is_closing():
            return  # the handler is about to be cancelled
        client.write(frame % (len(events), events) if frame else events)
        if client.get_write_buffer_size() > _BUFFER_BYTES and not exchange.ended:
            upstream.transport.pause_reading()
            exchange.wake()

    write(exchange.take_held())
    exchange.sink = write
    try:
        while not exchange.ended:
            if client.get_write_buffer_size() > _BUFFER_BYTES:
                async with asyncio.timeout(patience):
                    await request.writer.drain()
            if not exchange.ended:
                upstream.transport.resume_reading()
                await exchange.changed()
    except TimeoutError:
        client.abort()
        raise ConnectionResetError from None
    finally:
        exchange.sink = None
