"""The scheduler for asyncio: a request awaits its ticket."""

import asyncio
from dataclasses import replace
from time import monotonic

from stoker.scheduling.bookings import Lease
from stoker.scheduling.demand import Cause, Demand, Refusal
from stoker.scheduling.pool import Pool
from stoker.scheduling.queue import Ticket
from stoker.scheduling.scheduler import POLL_SECONDS, Scheduler
from stoker_router.metrics import Metrics, TenantMetrics


class AsyncScheduler:
    """Gives the scheduler the time, and wakes the requests that it has decided on."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._metrics = metrics
        self._waiting: dict[Ticket, asyncio.Future[Lease | Refusal]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, demand: Demand, tenant: TenantMetrics) -> Lease | Refusal:
        """A lease's replica is still in its pool, as long as the caller does not await."""
        result = self._scheduler.submit(demand, monotonic())
        if not isinstance(result, Ticket):
            return result
        decided = await self._wait(result, tenant)
        pool = self._scheduler.pools.get(demand.model)
        if isinstance(decided, Refusal) or (pool and _is_in(pool, decided)):
            return decided
        decided.close(monotonic())  # its replica left before this task woke up
        return await self.acquire(replace(demand, may_wait=False), tenant)

    def poll(self) -> None:
        """Call when a replica may have room again."""
        if not self._waiting:
            return
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._on_timer)
        for ticket, result in self._scheduler.poll(monotonic()):
            decided = self._waiting.pop(ticket)
            if not decided.cancelled():
                decided.set_result(result)
            elif isinstance(result, Lease):
                result.close(monotonic())

    def _on_timer(self) -> None:
        self._timer = None
        self.poll()

    async def _wait(self, ticket: Ticket, tenant: TenantMetrics) -> Lease | Refusal:
        self._waiting[ticket] = asyncio.get_running_loop().create_future()
        decided = self._waiting[ticket]
        tenant.waiting().inc()
        try:
            self.poll()
            result = await decided
        except BaseException:
            self._scheduler.cancel(ticket)
            self._waiting.pop(ticket, None)
            # The client may have left between the decision and this task's waking up.
            was_decided = decided.done() and not decided.cancelled()
            if was_decided and isinstance(unused := decided.result(), Lease):
                unused.close(monotonic())
            tenant.requests("left").inc()
            raise
        finally:
            tenant.waiting().dec()
        if isinstance(result, Lease):
            waits = self._metrics.hold_time if ticket.was_held else self._metrics.queue_wait
            waits.labels(ticket.demand.model).observe(result.granted_at - ticket.since)
        elif result.cause is not Cause.NO_REPLICA:
            tenant.requests("shed").inc()
        return result


def _is_in(pool: Pool, lease: Lease) -> bool:
    return pool.has(lease.replica) and pool.has(lease.decoder or lease.replica)
