"""Place a call, send it, and try other replicas while the client has seen nothing."""

import re
from time import monotonic

from stoker.wire.apis import answer_limit
from stoker_router.attempt import Attempt
from stoker_router.call import Call
from stoker_router.errors import RouterError
from stoker_router.exchange import Exchange, SilenceError
from stoker_router.fleet import Fleet
from stoker_router.grammars import Grammars
from stoker_router.observe.observer import Observer
from stoker_router.peers import Peers
from stoker_router.upstream import StaleConnectionError, UnreachableError, UpstreamError

_WORTH_ANOTHER_REPLICA = frozenset({429, 500, 502, 503, 504})
# A request that has seen two replicas die may be what killed them.
_MOST_LOST_REPLICAS = 2
_COMPILE_FAILED = re.compile(rb"Failed to compile \w+ grammar|Grammar preprocessing timed out")
_MOST_FAILED_GRAMMARS = 1000


class RetryBudget:
    """Keeps retries of refusals to a fifth of the traffic, so that they cannot feed overload."""

    _BURST = 100.0

    def __init__(self) -> None:
        self._balance = self._BURST

    def earn(self) -> None:
        self._balance = min(self._balance + 0.2, self._BURST)

    def spend(self) -> bool:
        allowed = self._balance >= 1
        self._balance -= allowed
        return allowed


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        max_retries: int,
        peers: Peers | None,
        grammars: Grammars,
        observer: Observer,
    ) -> None:
        self._fleet = fleet
        self._max_retries = max_retries
        self._peers = peers
        self._grammars = grammars
        self._observer = observer
        self._budget = RetryBudget()

    async def open(self, call: Call) -> Attempt:
        """The try that the client will get, at its first output or its end. `close` it."""
        if call.grammar is None:
            return await self._open(call)
        async with self._grammars.admitted(call.grammar):
            return await self._open(call)

    async def _open(self, call: Call) -> Attempt:
        self._budget.earn()
        tried: list[str] = []
        retries = lost = 0
        if (attempt := self._place(call, tried)) is None:
            await self._fleet.hear_from_newcomers()
        if (attempt := attempt or self._place(call, tried)) is None:
            raise RouterError(503, "no_replica", f"no replica of {call.pool.model} is ready")
        if call.key:
            call.recall = call.pool.account.history.recall(call.key)
        while True:
            try:
                await self._send(attempt)
            except BaseException:
                self.close(attempt)
                raise
            exchange = attempt.exchange
            is_retryable = exchange.ended and _is_retryable(exchange)
            if call.grammar:
                is_retryable = self._judge_grammar(call.grammar, attempt, is_retryable)
            if call.pinned or not is_retryable:
                if exchange.is_answered:
                    self._observer.answered(attempt)
                return attempt
            if isinstance(exchange.error, UnreachableError):
                self._mark_down(attempt)
            else:
                retries += 1
                lost += exchange.error is not None
                exhausted = retries > self._max_retries or lost >= _MOST_LOST_REPLICAS
                if exhausted or not (exchange.error or self._budget.spend()):
                    return attempt
            tried.append(attempt.target.replica.name)
            if (following := self._place(call, tried)) is None:
                return attempt
            self.close(attempt, retried=True)
            attempt = following

    def close(self, attempt: Attempt, retried: bool = False) -> None:
        call, target, exchange = attempt.call, attempt.target, attempt.exchange
        worker, outcome = target.worker, exchange.outcome
        worker.exchanges.discard(exchange)
        exchange.abandon()
        if attempt.request_id and exchange.connection and (exchange.error or outcome == 499):
            worker.abort(attempt.request_id)
        usage = exchange.usage() if call.api.computes else None
        if usage and usage.cached is None and target.reports_cache:
            usage = usage._replace(cached=0)  # some routes leave a zero out
        call.pool.placer.finish(attempt.placement, usage)
        if self._peers:
            self._peers.load_changed()
        if outcome == 200 and call.api.computes:
            worker.failures_in_a_row, worker.progress_at = 0, monotonic()
        elif outcome >= 500:
            worker.failures_in_a_row += 1
        self._observer.closed(attempt, outcome, usage, retried)

    def _judge_grammar(self, digest: str, attempt: Attempt, is_retryable: bool) -> bool:
        """Note what this try says of its grammar, and return whether to try another replica."""
        exchange, target = attempt.exchange, attempt.target
        if exchange.is_answered:
            self._grammars.served(digest)
            target.failed_grammars.pop(digest, None)
        elif type(exchange.error) is UpstreamError:
            if not target.worker.is_leaving:
                self._grammars.crashed(digest, target.worker.name)
            return is_retryable and not self._grammars.is_quarantined(digest)
        elif exchange.outcome == 400 and _COMPILE_FAILED.search(said := exchange.held()):
            if len(target.failed_grammars) >= _MOST_FAILED_GRAMMARS:
                del target.failed_grammars[next(iter(target.failed_grammars))]
            target.failed_grammars[digest] = None
            target.metrics.grammar_failures.inc()
            return b"timed out" in said  # another replica may be quicker; a bad grammar stays bad
        return is_retryable

    def _mark_down(self, attempt: Attempt) -> None:
        worker = attempt.target.worker
        if (monitor := self._fleet.monitors.get(worker.name)) and monitor.worker is worker:
            monitor.mark_down(str(attempt.exchange.error))

    def _place(self, call: Call, tried: list[str]) -> Attempt | None:
        pool = call.pool
        if call.pinned:
            placement = pool.placer.pin(call.pinned)
        else:
            limit = answer_limit(call.api.shape, call.body.fields) if call.body else None
            chosen = pool.placer.place(
                call.key,
                monotonic(),
                answer_limit=limit,
                streams=call.streams,
                avoid=_avoided(call, tried) if call.grammar else tried,
            )
            if chosen is None:
                return None
            placement = chosen
        name = placement.replica.name
        if self._peers:
            self._peers.placed(pool.model, name, call.key)
        return Attempt(
            call, pool.targets[name], placement, Exchange(call.api.shape, call.adds_usage)
        )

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
            call.pool.placer.first_token(attempt.placement)
            if self._peers:
                self._peers.load_changed()
        elif isinstance(exchange.error, StaleConnectionError):
            worker.exchanges.discard(exchange)
            attempt.exchange = Exchange(call.api.shape, call.adds_usage)
            await self._send(attempt, fresh=True)
            if isinstance(attempt.exchange.error, UnreachableError):
                # It was no idle close, then: the replica died, perhaps of this request.
                self._mark_down(attempt)
                attempt.exchange.error = UpstreamError("closed the connection")


def _avoided(call: Call, tried: list[str]) -> list[str]:
    """Replicas that have failed this grammar are a last resort."""
    others = [t for name, t in call.pool.targets.items() if t.replica.usable and name not in tried]
    failed = [target.replica.name for target in others if call.grammar in target.failed_grammars]
    return tried + failed if len(failed) < len(others) else tried


def _is_retryable(exchange: Exchange) -> bool:
    if isinstance(exchange.error, SilenceError):
        return False  # the request has used up its time
    return exchange.outcome in _WORTH_ANOTHER_REPLICA and exchange.failed_before_output
