"""Send a stream to its client, and get the rest from another replica if its own dies."""

import asyncio
import re
from dataclasses import dataclass, replace

from stoker.scheduling.scheduler import Scheduler
from stoker.wire.body import Body
from stoker.wire.continuation import Plan, plan_rest
from stoker.wire.holdback import HoldBack, Holder
from stoker.wire.resumable import can_replay
from stoker.wire.splice import Splicer, splicer_for
from stoker.wire.transcript import Transcript
from stoker.wire.usage import Usage
from stoker_router.http.errors import RouterError
from stoker_router.http.exchange import Exchange, SilenceError
from stoker_router.http.memory import BODY_COPIES
from stoker_router.http.server import Client, Request
from stoker_router.metrics import Metrics
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.deliver import Change, stream_through
from stoker_router.proxy.dispatch import Dispatcher
from stoker_router.proxy.keying import Keying

#: Pieces that a model's transcripts keep uncompressed, about 30 MiB, shared as if by at least 100
#: streams. With fewer, short streams would be compressed too, which costs CPU.
_UNCOMPRESSED_PIECES, _FEWEST_SHARERS = 100_000, 100
#: What one stream may hold back: about 14,000 tokens.
MAX_HELD_BYTES = 4 * 2**20


@dataclass(slots=True)
class _Stream:
    """What the router keeps of a stream that can be resumed."""

    client: Client
    #: The request's body.
    original: bytes
    transcript: Transcript
    #: What the client asked for, or else the first replica's default.
    wants_usage: bool
    hold_from: re.Pattern[bytes] | None
    change: Change | None

    async def pass_on(self, exchange: Exchange, headers: bytes, splicer: Splicer | None) -> None:
        """Send one replica's events, until it has ended or failed."""
        if not (splicer or self.hold_from):  # the usual case: the client's socket comes first
            self.transcript.record(exchange.held())
            exchange.tap = self.transcript.record
            await stream_through(self.client, exchange, headers, self.change)
            return
        holder = Holder(self.hold_from, self._has_room)

        def for_client(events: bytes) -> bytes:
            if splicer:
                events = splicer.splice(events)
                if splicer.has_diverged:
                    exchange.reject()
            return self._recorded(holder.feed(events))

        await stream_through(self.client, exchange, headers, for_client)
        if not exchange.error:
            self.write(holder.release())

    def write(self, events: bytes) -> None:
        if data := self._recorded(events):
            self.client.stream(data)

    def _has_room(self, held: int) -> bool:
        """Held events count against the router's memory cap, and give way to new requests."""
        keep, body = self.client.allowance.keep_if_spare, len(self.original)
        if held <= MAX_HELD_BYTES and keep(body + held):
            return True
        keep(body)
        return False

    def _recorded(self, events: bytes) -> bytes:
        if events:
            self.transcript.record(events)
        return self.change(events) if self.change and events else events


class Streams:
    """Takes a streamed call from its first output to its end."""

    def __init__(
        self,
        keying: Keying,
        dispatcher: Dispatcher,
        scheduler: Scheduler,
        metrics: Metrics,
        hold_back: HoldBack,
    ) -> None:
        self._keying = keying
        self._dispatcher = dispatcher
        self._scheduler = scheduler
        self._metrics = metrics
        self._hold_back = hold_back

    async def send(
        self, request: Request, attempt: Attempt, headers: bytes, change: Change | None = None
    ) -> RouterError | None:
        """Returns the error to end the stream with, if it could not be finished. The caller
        closes `attempt`.
        """
        stream, exchange = self._if_resumable(request.client, attempt, change), attempt.exchange
        # A stream may last for minutes, so no more of the request is kept than may be needed.
        attempt.call.body, request.body = None, b""
        if stream is None:
            await stream_through(request.client, exchange, headers, change)
            return attempt.failure() if exchange.error else None
        await stream.pass_on(exchange, headers, None)
        return await self._resume_on_another_replica(stream, attempt) if exchange.error else None

    def _if_resumable(
        self, client: Client, attempt: Attempt, change: Change | None
    ) -> _Stream | None:
        call, shape = attempt.call, attempt.call.api.shape
        size = len(call.body.raw) if call.body and can_replay(shape, call.body.fields) else 0
        if not (call.allowance.keep_if_spare(size) and size and call.body):
            return None
        sharers = self._scheduler.open_sequences(call.model.name) + _FEWEST_SHARERS
        is_incremental = attempt.endpoint.info.incremental_streaming_output
        return _Stream(
            client,
            call.body.raw,
            Transcript(shape, is_incremental, _UNCOMPRESSED_PIECES // sharers + 16),
            wants_usage=not attempt.adds_usage,
            hold_from=self._hold_back.start_for(shape, call.body.fields),
            change=change,
        )

    async def _resume_on_another_replica(
        self, stream: _Stream, attempt: Attempt
    ) -> RouterError | None:
        call = attempt.call
        try:
            while attempt.exchange.error:
                failure = attempt.failure()
                if isinstance(attempt.exchange.error, SilenceError):
                    return failure  # the request has used up its time
                call.allowance.hold_request(BODY_COPIES * len(stream.original))
                body = await self._keying.parse(stream.original)
                if (plan := await asyncio.to_thread(_plan, stream, attempt, body)) is None:
                    return failure
                if plan.edits is None:
                    stream.write(plan.ending(call.prompt_tokens))
                    written = plan.written or plan.sent.text_events
                    attempt.history.ended_with = Usage(call.prompt_tokens, None, written)
                    return None
                attempt.history.answer_in_prompt = plan.written
                body.change(plan.edits)
                await self._keying.attach(again := replace(call, is_continuation=True), body)
                del body  # `again` has the only reference, and drops it once it is sent
                if (following := await self._dispatcher.resume(attempt, again)) is None:
                    return failure
                attempt, again.body = following, None
                call.allowance.keep_if_spare(len(stream.original))
                if not attempt.exchange.has_output:
                    return failure
                splicer = splicer_for(plan, attempt.endpoint.info.incremental_streaming_output)
                await stream.pass_on(attempt.exchange, b"", splicer)
                if splicer.has_diverged:
                    problem = f"{failure}, and the next one did not repeat what was already sent"
                    return RouterError(failure.status, failure.code, problem)
                if splicer.has_caught_up:
                    self._metrics.resumed.labels(call.model.name).inc()
            return None
        except RouterError as refusal:  # there is no memory, or its schema is in quarantine by now
            return refusal
        finally:
            self._dispatcher.close(attempt)


def _plan(stream: _Stream, failed: Attempt, body: Body) -> Plan | None:
    """It reads the whole transcript, so it runs in a thread."""
    if (sent := stream.transcript.read()) is None:
        return None
    encoder = failed.endpoint.rendering.keyer.encoder
    tokenizer = encoder if encoder.has_tokenizer else None
    return plan_rest(failed.call.api.shape, body.fields, sent, tokenizer, stream.wants_usage)
