"""Admit a call, place it, send it, and try other replicas when that fails."""

from collections.abc import Sequence
from functools import partial
from time import monotonic

from stoker.scheduling.placer import EVERY_REPLICA
from stoker_router.fleet.fleet import Fleet
from stoker_router.http.errors import RouterError
from stoker_router.http.upstream import StaleConnectionError, UnreachableError, UpstreamError
from stoker_router.observe.observer import Observer
from stoker_router.peers.peers import Peers
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.call import Call
from stoker_router.proxy.exchange import Exchange
from stoker_router.proxy.grammars import Grammars
from stoker_router.proxy.retries import Retries, is_retryable
from stoker_router.proxy.waiting import Admission


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        admission: Admission,
        retries: Retries,
        peers: Peers | None,
        grammars: Grammars,
        observer: Observer,
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._retries = retries
        self._peers = peers
        self._grammars = grammars
        self._observer = observer

    async def open(self, call: Call) -> Attempt:
        """The try that the client will get, at its first output or its end. `close` it."""
        if call.grammar is None:
            return await self._persevere(await self._admit(call))
        async with self._grammars.admitted(call.grammar):
            return await self._persevere(await self._admit(call))

    async def resume(self, failed: Attempt, rest: Call) -> Attempt | None:
        """Like `open`, for the rest of a stream. It has had its turn, so it does not queue."""
        following = await self._another(failed, rest)
        return following and await self._persevere(following)

    def close(self, attempt: Attempt, retried: bool = False) -> None:
        if attempt.is_closed:
            return
        attempt.is_closed = True
        call, target, exchange = attempt.call, attempt.target, attempt.exchange
        worker, outcome = target.worker, exchange.outcome
        worker.exchanges.discard(exchange)
        exchange.abandon()
        if attempt.request_id and exchange.connection and (exchange.error or outcome == 499):
            worker.abort(attempt.request_id)
        usage = exchange.usage() if call.api.computes else None
        if usage and usage.cached is None and target.reports_cache:
            usage = usage._replace(cached=0)  # some routes leave a zero out
        if call.tenant.tokens and call.api.computes and not retried:
            call.tenant.spend(0, attempt.tokens_used(usage) - call.charged)
        call.pool.placer.finish(attempt.placement, usage)
        call.pool.gate.leave(call.tenant.party, call.width)
        if outcome == 200 and call.api.computes:
            worker.failures_in_a_row, worker.progress_at = 0, monotonic()
        elif outcome >= 500:
            worker.failures_in_a_row += 1
        self._load_fell(call)
        self._observer.closed(attempt, outcome, usage, retried)

    async def _admit(self, call: Call) -> Attempt:
        self._retries.earn()
        if call.tenant.tokens and call.api.computes:
            call.tenant.count_prompt(call.prompt_tokens)
            call.charged = call.prompt_tokens
        try:
            if self._admission.lets_through(call):
                attempt = self._place(call)
            else:
                attempt = await self._admission.wait(
                    call, partial(self._place, call, ()), self._undo
                )
            if attempt is None:
                await self._fleet.hear_from_newcomers()
            if (attempt := attempt or self._place(call)) is None:
                raise RouterError(503, "no_replica", f"no replica of {call.pool.model} is ready")
        except BaseException:
            if call.charged:
                call.tenant.spend(0, -call.charged)
            raise
        if call.key:
            call.recall = call.pool.account.history.recall(call.key)
        return attempt

    def _undo(self, attempt: Attempt) -> None:
        """Its client left between its placement and its sending."""
        self.close(attempt)
        attempt.call.charged = 0

    async def _persevere(self, attempt: Attempt) -> Attempt:
        call = attempt.call
        try:
            while True:
                await self._send(attempt)
                exchange = attempt.exchange
                may_retry = exchange.ended and is_retryable(exchange)
                if call.grammar:
                    may_retry = self._grammars.judge(call.grammar, attempt, may_retry)
                if call.pinned or not may_retry:
                    if exchange.is_answered:
                        self._observer.answered(attempt)
                    return attempt
                if (following := await self._another(attempt, call)) is None:
                    return attempt
                attempt = following
        except BaseException:
            self.close(attempt)
            raise

    async def _another(self, failed: Attempt, call: Call) -> Attempt | None:
        """The next try, if there is to be one. The failed one is then closed."""
        avoid = []
        if isinstance(failed.exchange.error, UnreachableError):
            self._mark_down(failed)
            avoid.append(failed.target.replica.name)
        if not await self._retries.allow(failed):
            return None
        avoid += call.refused_by
        lost = [target.replica.name for target in call.lost_on]
        # A lost connection may have been no fault of the replica's, so that one is a last resort.
        following = self._place(call, avoid + lost) or (self._place(call, avoid) if lost else None)
        if following:
            self.close(failed, retried=True)
        return following

    def _load_fell(self, call: Call) -> None:
        if self._peers:
            self._peers.load_changed()
        if call.pool.gate.queue.count:
            self._admission.release(call.pool)

    def _mark_down(self, attempt: Attempt) -> None:
        worker = attempt.target.worker
        if (monitor := self._fleet.monitors.get(worker.name)) and monitor.worker is worker:
            monitor.mark_down(str(attempt.exchange.error))

    def _place(
        self, call: Call, avoid: Sequence[str] = (), among: int = EVERY_REPLICA
    ) -> Attempt | None:
        pool, party, now = call.pool, call.tenant.party, monotonic()
        if call.grammar:
            self._grammars.check(call.grammar)  # it may have killed replicas while this waited
            avoid = [*avoid, *self._grammars.failed_on(call.grammar, pool, avoid)]
        if call.pinned:
            placement = pool.placer.pin(call.pinned) if call.pinned in pool.targets else None
        else:
            placement = pool.placer.place(
                call.key,
                now,
                answer_limit=call.answer_limit,
                streams=call.streams,
                width=call.width,
                avoid=avoid,
                among=among,
                keeps_spare=pool.gate.keeps_spare_from(party, now),
            )
        if placement is None:
            return None
        pool.gate.enter(party, call.width)
        name = placement.replica.name
        if self._peers:
            self._peers.placed(pool.model, name, call.key)
        exchange = Exchange(call.api.shape, call.adds_usage)
        return Attempt(call, pool.targets[name], placement, exchange, now)

    async def _send(self, attempt: Attempt, fresh: bool = False) -> None:
        call, exchange, worker = attempt.call, attempt.exchange, attempt.target.worker
        headers, body, attempt.request_id = call.for_replica(attempt.target)
        try:
            exchange.connection = await worker.upstream.send(
                call.method, call.target, headers, body, exchange, fresh
            )
        except UpstreamError as error:
            exchange.on_end(error)
            return
        del body
        worker.exchanges.add(exchange)
        await exchange.changed()
        if exchange.has_output:
            attempt.first_token_at = monotonic()
            call.pool.placer.first_token(attempt.placement, attempt.first_token_at)
            self._load_fell(call)
        elif isinstance(exchange.error, StaleConnectionError):
            worker.exchanges.discard(exchange)
            attempt.exchange = Exchange(call.api.shape, call.adds_usage)
            await self._send(attempt, fresh=True)
            if isinstance(attempt.exchange.error, UnreachableError):
                # It was no idle close, then: the replica died, perhaps of this request.
                self._mark_down(attempt)
                attempt.exchange.error = UpstreamError("closed the connection")
