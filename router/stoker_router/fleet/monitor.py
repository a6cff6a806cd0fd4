"""Decide whether a worker gets traffic. Slow is not dead: only silence and refusal count."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from stoker.runtime.tasks import wait_for
from stoker_router.fleet.pool import Pool, Target
from stoker_router.fleet.worker import Identity, Worker
from stoker_router.http.upstream import UnreachableError, UpstreamError
from stoker_router.proxy.exchange import SilenceError
from stoker_router.settings import Settings

log = logging.getLogger(__name__)

_FAILURES_BEFORE_A_TEST = 3
_MISSED_PROBES_BEFORE_DOWN = 3
_PROBES_BETWEEN_IDENTITIES = 60


class Monitor:
    def __init__(
        self, worker: Worker, settings: Settings, pool_for: Callable[[Identity], Awaitable[Pool]]
    ) -> None:
        self.worker = worker
        self.pool: Pool | None = None
        self.probed = asyncio.Event()
        self._probe_now = asyncio.Event()
        self._settings = settings
        self._pool_for = pool_for
        self._targets: list[Target] = []
        self._problem: str | None = "has not answered yet"
        self._generates = self._is_admitted = True
        self._missed_probes = self._probes = 0
        self._work_done: dict[int, float] = {}

    @property
    def is_healthy(self) -> bool:
        return self._generates and not self._problem

    @property
    def state(self) -> str:
        if self._problem or not self._generates:
            return self._problem or "cannot generate"
        return (
            "is serving"
            if self._is_admitted
            else "is leaving"
            if self.worker.is_leaving
            else "is not Ready"
        )

    def admit(self, is_admitted: bool) -> None:
        if is_admitted != self._is_admitted:
            self._is_admitted = is_admitted
            self._publish()
            if is_admitted and self._problem:
                # A rollout ends the next pod as soon as this one is Ready.
                self.probed.clear()
                self._probe_now.set()

    def mark_down(self, problem: str) -> None:
        """Until the next probe that succeeds."""
        if problem != self._problem:
            log.warning("worker %s %s", self.worker.name, problem)
        self._problem = problem
        self._publish()

    def leave(self) -> None:
        for target in self._targets:
            assert self.pool
            self.pool.leave(target)
        self.pool, self._targets = None, []

    async def probe_forever(self) -> None:
        while True:
            try:
                await self._probe()
                self._missed_probes = 0
            except UnreachableError as error:
                self.mark_down(str(error))
            except (UpstreamError, TimeoutError) as error:
                self._missed_probes += 1
                limit = self._settings.health_check_timeout_secs
                missing = self._missed_probes >= _MISSED_PROBES_BEFORE_DOWN
                if self._problem or (missing and self.worker.silent_for() > limit):
                    self.mark_down(str(error) or "does not answer")
            if not self._probe_now.is_set():
                self.probed.set()
            await wait_for(self._probe_now, self._settings.health_check_interval_secs)

    async def test_when_in_doubt(self) -> None:
        """Failed requests are only a suspicion, since a client can cause them."""
        worker, patience = self.worker, self._settings.stall_timeout_secs
        while True:
            await asyncio.sleep(self._settings.health_check_interval_secs)
            stalled = bool(worker.exchanges) and worker.silent_for() > patience
            if (
                self._generates
                and not stalled
                and worker.failures_in_a_row < _FAILURES_BEFORE_A_TEST
            ):
                continue
            worker.failures_in_a_row = 0
            try:
                async with asyncio.timeout(patience):
                    generates = await worker.can_generate()
            except TimeoutError:
                generates = worker.silent_for() < patience and self._generates
                for exchange in () if generates else list(worker.exchanges):
                    exchange.abandon(UpstreamError("has stopped generating"))
            if generates:
                worker.progress_at = monotonic()
            if generates != self._generates:
                log.warning(
                    "worker %s %s", worker.name, "works again" if generates else "cannot generate"
                )
            self._generates = generates
            self._publish()

    def enforce_time_limits(self) -> None:
        settings, now = self._settings, monotonic()
        for exchange in list(self.worker.exchanges):
            limit = (
                settings.idle_timeout_secs if exchange.has_output else settings.request_timeout_secs
            )
            if now - exchange.heard_at > limit:
                exchange.abandon(SilenceError(f"sent nothing for {limit:g} s"))
        self.worker.upstream.close_idle()

    async def _probe(self) -> None:
        worker, limit = self.worker, self._settings.health_check_timeout_secs
        async with asyncio.timeout(limit):
            is_ready = await worker.is_ready()
        if not is_ready:
            self.mark_down("is not ready")
            return
        self._probes += 1
        if self._problem or self._probes % _PROBES_BETWEEN_IDENTITIES == 0:
            async with asyncio.timeout(3 * limit):
                identity = await worker.identify()
            await self._take_identity(identity)
        with suppress(UpstreamError, TimeoutError):  # routing works without these figures
            async with asyncio.timeout(limit):
                await self._read_loads()
        if self._problem:
            log.info("worker %s is up", worker.name)
            self._problem = None
            self._publish()

    async def _take_identity(self, identity: Identity) -> None:
        known = self.worker.identity
        pool = await self._pool_for(identity)
        self.worker.identity = pool.identity = identity
        if known is None or known.info != identity.info:
            self._join(pool)

    def _join(self, pool: Pool) -> None:
        assert self.worker.identity
        self.leave()
        self.pool, self._targets = pool, pool.join(self.worker, self.worker.identity.info)
        self._publish()

    async def _read_loads(self) -> None:
        loads = await self.worker.loads()
        before, self._work_done = self._work_done, {load.dp_rank: load.work_done for load in loads}
        assert self.pool
        if any(done < before.get(rank, 0) for rank, done in self._work_done.items()):
            log.info("worker %s has restarted", self.worker.name)
            self._join(self.pool)
        if self._work_done != before:
            self.worker.progress_at = monotonic()
        unread = sum(exchange.is_paused for exchange in self.worker.exchanges)
        for load in loads:
            if 0 <= load.dp_rank < len(self._targets):
                self.pool.placer.take_report(self._targets[load.dp_rank].replica.name, load, unread)

    def _publish(self) -> None:
        for target in self._targets:
            assert self.pool
            self.pool.placer.set_usable(target.replica.name, self.is_healthy and self._is_admitted)
