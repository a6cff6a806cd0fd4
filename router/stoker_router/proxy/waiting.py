"""Hold requests while their model's replicas are saturated, within bounds of bytes and time."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from stoker.scheduling.queue import Waiter
from stoker_router.fleet.pool import Pool
from stoker_router.http.errors import RouterError, retry_after
from stoker_router.metrics import Metrics
from stoker_router.proxy.attempt import Attempt
from stoker_router.proxy.call import Call
from stoker_router.settings import Settings

# Room also comes with time, and from other routers and health checks, none of which call here.
_TICK_SECONDS = 0.005
_BYTES_BESIDE_THE_BODY = 4096
_LONGEST_RETRY_AFTER = 30


#: Takes the replicas to keep to, as bits.
Place = Callable[[int], Attempt | None]


class _Held(NamedTuple):
    place: Place
    placed: asyncio.Future[Attempt | None]


class Admission:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._pools: set[Pool] = set()
        self._timer: asyncio.TimerHandle | None = None

    def lets_through(self, call: Call) -> bool:
        if self._settings.disable_queue or not call.api.computes:
            return True
        return call.pool.gate.lets_through(call.tenant.party, monotonic(), call.pinned_bit)

    async def wait(
        self, call: Call, place: Place, undo: Callable[[Attempt], None]
    ) -> Attempt | None:
        """`place` is called the moment that there is room, before the next waiter is looked at."""
        pool, tenant, loop = call.pool, call.tenant, asyncio.get_running_loop()
        size = len(call.body.raw if call.body else b"") + len(call.headers) + _BYTES_BESIDE_THE_BODY
        held = _Held(place, loop.create_future())
        waiter = Waiter(
            tenant.party, call.key, size, monotonic(), held, call.width, call.pinned_bit
        )
        pool.gate.queue.add(waiter)
        self._pools.add(pool)
        self.release(pool)
        self._shed_excess()
        self._timer = self._timer or loop.call_later(_TICK_SECONDS, self._tick)
        tenant.metrics.waiting().inc()
        try:
            attempt = await held.placed
        except asyncio.CancelledError:
            pool.gate.queue.discard(waiter)
            placed = held.placed
            if not placed.cancelled() and not placed.exception() and (attempt := placed.result()):
                undo(attempt)
            else:
                tenant.metrics.requests("left").inc()
            raise
        except RouterError as error:
            if error.status == 429:
                tenant.metrics.requests("shed").inc()
            raise
        finally:
            tenant.metrics.waiting().dec()
        self._metrics.queue_wait.labels(pool.model).observe(monotonic() - waiter.since)
        return attempt

    def release(self, pool: Pool) -> None:
        while released := pool.gate.release(monotonic()):
            waiter, among = released
            place, placed = waiter.item
            if not placed.done():
                try:
                    placed.set_result(place(among))
                except Exception as error:
                    placed.set_exception(error)

    def _tick(self) -> None:
        self._timer = None
        limit = self._settings.queue_timeout_secs
        for pool in self._pools:
            self.release(pool)
            for waiter in pool.gate.queue.older_than(monotonic() - limit):
                _shed(
                    pool, waiter, "queue_timeout", f"no replica had room within {limit:g} s", limit
                )
        self._pools = {pool for pool in self._pools if pool.gate.queue}
        if self._pools:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _shed_excess(self) -> None:
        """The newest requests of the tenant that has the most waiting for its weight go first."""
        queues = {pool: pool.gate.queue for pool in self._pools}
        while (
            sum(queue.bytes for queue in queues.values()) > self._settings.max_queue_size
            and sum(map(len, queues.values())) > 1
        ):
            lines = ((pool, line) for pool, queue in queues.items() for line in queue.lines())
            pool, line = max(lines, key=lambda pair: pair[1].excess)
            waited = monotonic() - next(iter(line.waiters)).since
            problem = "the queue is full, and this tenant has the most in it"
            _shed(pool, next(reversed(line.waiters)), "queue_full", problem, waited)


def _shed(pool: Pool, waiter: Waiter[_Held], code: str, problem: str, waited: float) -> None:
    pool.gate.queue.discard(waiter)
    advice = retry_after(min(math.ceil(waited / 2) or 1, _LONGEST_RETRY_AFTER))
    if not waiter.item.placed.done():
        error = RouterError(429, code, f"{pool.model} is saturated: {problem}", advice)
        waiter.item.placed.set_exception(error)
