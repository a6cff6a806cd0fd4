"""Give the client its answer byte for byte, and resume a stream whose replica fails."""

import asyncio
from dataclasses import replace
from functools import partial

from stoker.scheduling.scheduler import Scheduler
from stoker.wire.continuation import Continuation, can_continue, continuation
from stoker.wire.transcript import Transcript
from stoker_router.http import headers
from stoker_router.http.errors import Response, RouterError
from stoker_router.http.exchange import SilenceError
from stoker_router.http.memory import BODY_COPIES
from stoker_router.http.server import Client, Request
from stoker_router.metrics import Metrics
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.call import Call
from stoker_router.proxy.deliver import stream_through
from stoker_router.proxy.dispatch import Dispatcher
from stoker_router.proxy.keying import Keying

# What all of a model's transcripts keep unread, about 30 MiB, and so at most 1,000 for each.
_UNREAD_PIECES, _FEWEST_SHARERS = 100_000, 100


class Relay:
    """Takes a call from its first output to its end."""

    def __init__(
        self, keying: Keying, dispatcher: Dispatcher, scheduler: Scheduler, metrics: Metrics
    ) -> None:
        self._scheduler = scheduler
        self._keying = keying
        self._dispatcher = dispatcher
        self._metrics = metrics

    async def answer(self, request: Request, call: Call) -> Response | None:
        attempt = await self._dispatcher.open(call)
        try:
            exchange = attempt.exchange
            if exchange.error and not exchange.has_output:
                raise attempt.failure()
            lines = headers.for_client(exchange.headers) + attempt.routing_headers
            if exchange.scanner is None:
                if request.client.is_streaming:
                    raise RouterError.from_engine(exchange.outcome, exchange.held(), lines)
                return Response(exchange.status, lines, exchange.held())
            # A stream may last for minutes, so no more of the request is kept than may be needed.
            original = _if_it_can_continue(call)
            original = original if call.allowance.keep_if_spare(len(original)) else b""
            call.body, request.body = None, b""
            transcript = None
            if original:
                info = attempt.endpoint.info
                open_requests = self._scheduler.open_sequences(call.model.name)
                pieces = _UNREAD_PIECES // (open_requests + _FEWEST_SHARERS) + 16
                transcript = Transcript(call.api.shape, info.incremental_streaming_output, pieces)
                transcript.record(exchange.held())
                exchange.tap = transcript.record
            await stream_through(request.client, exchange, lines)
            if exchange.error and not (
                transcript
                and await self._resume_on_another_replica(
                    request.client, attempt, original, transcript
                )
            ):
                request.client.stream(attempt.failure().event(call.api.shape))
            return None
        finally:
            self._dispatcher.close(attempt)

    async def _resume_on_another_replica(
        self, client: Client, attempt: Attempt, original: bytes, transcript: Transcript
    ) -> bool:
        """Returns whether the stream got its end."""
        call = attempt.call
        try:
            while attempt.exchange.error:
                said = transcript.said()
                if said is None or isinstance(attempt.exchange.error, SilenceError):
                    return False
                call.allowance.hold_request(BODY_COPIES * len(original))
                body, encoder = (
                    await self._keying.parse(original),
                    attempt.endpoint.rendering.keyer.encoder,
                )
                rest = await asyncio.to_thread(
                    continuation,
                    call.api.shape,
                    body.fields,
                    said,
                    encoder if encoder.has_tokenizer else None,
                    transcript.is_cumulative,
                )
                if rest is None:
                    return False
                if rest.edits is None:
                    client.stream(rest.ending(None if attempt.adds_usage else call.prompt_tokens))
                    return True
                body.change(rest.edits)
                await self._keying.attach(again := replace(call, is_continuation=True), body)
                del body
                if (following := await self._dispatcher.resume(attempt, again)) is None:
                    return False
                attempt, again.body = following, None
                if not attempt.exchange.has_output:
                    return False
                self._metrics.resumed.labels(call.model.name).inc()
                change = partial(_spliced, rest, transcript)
                await stream_through(client, attempt.exchange, b"", change)
            return True
        finally:
            self._dispatcher.close(attempt)


def _if_it_can_continue(call: Call) -> bytes:
    body = call.body
    is_plain = body and not call.constraint and can_continue(call.api.shape, body.fields)
    return body.raw if body and is_plain else b""


def _spliced(rest: Continuation, transcript: Transcript, events: bytes) -> bytes:
    if events := rest.splice(events):
        transcript.record(events)
    return events
