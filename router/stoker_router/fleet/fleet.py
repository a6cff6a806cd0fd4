"""Every worker, grouped by the model that it serves."""

import asyncio
from collections.abc import Set
from contextlib import suppress
from time import monotonic
from typing import Any

from stoker.gossip import Warmed
from stoker.runtime.settings import worker_names
from stoker.runtime.tasks import Tasks
from stoker_router.fleet.keyers import Keyers
from stoker_router.fleet.monitor import Monitor
from stoker_router.fleet.pool import Pool
from stoker_router.fleet.warmed import RecentlyWarmed
from stoker_router.fleet.worker import Identity, Worker
from stoker_router.http.errors import RouterError
from stoker_router.metrics import Metrics
from stoker_router.settings import Settings

# A replica is worth more with its tokenizer, but not worth waiting for a slow download.
_TOKENIZER_WAIT_SECONDS = 10
#: A model with no worker is an outage until then, and afterwards one that was removed.
FORGET_SECONDS = 1800


class Fleet:
    def __init__(self, settings: Settings, metrics: Metrics, keyers: Keyers) -> None:
        self.pools: dict[str, Pool] = {}
        self.monitors: dict[str, Monitor] = {}
        #: Set once the workers' addresses are known.
        self.listed = asyncio.Event()
        #: Set once every worker has been asked and, of those given by flag, one has answered.
        self.discovered = asyncio.Event()
        self._settings = settings
        self._metrics = metrics
        self._keyers = keyers
        self._tasks = Tasks()
        self._watchers: dict[str, list[asyncio.Task[None]]] = {}
        self._retiring: set[Monitor] = set()
        self._warmed = RecentlyWarmed()

    def start(self) -> None:
        for url in worker_names(self._settings.worker_urls):
            self.add(url, url)
            self.listed.set()
        self._tasks.start(self._tend())
        self._tasks.start(self._await_discovery())

    async def stop(self) -> None:
        await self._tasks.stop()
        for monitor in [*self.monitors.values(), *self._retiring]:
            monitor.leave()
            await monitor.worker.close()
        while self.pools:
            await self.pools.popitem()[1].close()

    def add(self, name: str, url: str) -> None:
        worker = Worker(name, url, self._settings.api_key)
        monitor = self.monitors[name] = Monitor(worker, self._settings, self._pool_for)
        watching = monitor.probe_forever(), monitor.test_when_in_doubt()
        self._watchers[name] = [self._tasks.start(work) for work in watching]

    def remove(self, name: str) -> None:
        """Its open requests finish."""
        monitor = self.monitors.pop(name)
        probing, testing = self._watchers.pop(name)
        probing.cancel()
        monitor.leave()
        monitor.probed.set()
        self._retiring.add(monitor)
        self._tasks.start(self._retire(monitor, testing))

    async def hear_from_newcomers(self) -> None:
        """Wait a moment for workers that have just been added or admitted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                for monitor in list(self.monitors.values()):
                    await monitor.probed.wait()

    def note_warmed(self, warmed: Warmed) -> None:
        self._warmed.add(warmed, monotonic())
        for pool in self.pools.values():
            if target := pool.targets.get(warmed.replica):
                pool.note_warmed(target, warmed)

    @property
    def can_serve(self) -> bool:
        pools = self.pools.values()
        return any(replica.usable for pool in pools for replica in pool.placer.replicas.values())

    def model_cards(self, allowed: Set[str] | None) -> dict[str, dict[str, Any]]:
        identities = (pool.identity for pool in self._serving(allowed))
        return {name: card for identity in identities for name, card in identity.cards.items()}

    def resolve(self, model: Any, allowed: Set[str] | None) -> tuple[Pool, str]:
        """The pool and the adapter for a request's `model`, among a tenant's models."""
        if model is not None and not isinstance(model, str):
            raise RouterError(400, "invalid_model", "`model` must be a string")
        pool, adapter = self._find(model or "default", allowed)
        if allowed is not None and pool.model not in allowed:
            raise RouterError(403, "model_not_allowed", f"this key may not use {pool.model}")
        return pool, adapter

    def _serving(self, allowed: Set[str] | None) -> list[Pool]:
        pools = (pool for pool in self.pools.values() if pool.targets)
        return [pool for pool in pools if allowed is None or pool.model in allowed]

    def _find(self, model: str, allowed: Set[str] | None) -> tuple[Pool, str]:
        if pool := self.pools.get(model):
            return pool, ""
        for name, pool in self.pools.items():
            if model.startswith(f"{name}:"):
                return pool, model[len(name) + 1 :]
        base, _, adapter = model.partition(":")
        pools = self._serving(allowed)
        if base == "default" and len(pools) == 1:
            return pools[0], adapter
        for pool in pools:
            if model in pool.identity.cards:
                return pool, model
        served = ", ".join(sorted(pool.model for pool in pools)) or "none yet"
        if base == "default" and pools:
            raise RouterError(400, "model_required", f"name a model: {served}")
        problem = f"the model {model[:200]!a} is not served here (served: {served})"
        if not pools or any(monitor.pool is None for monitor in self.monitors.values()):
            raise RouterError(503, "no_replica", f"{problem}, and a worker has not answered yet")
        raise RouterError(404, "model_not_found", problem)

    async def _pool_for(self, identity: Identity) -> Pool:
        model = identity.info.served_model_name
        if model not in self.pools:
            self.pools[model] = Pool(
                identity, self._settings, self._metrics, self._keyers, self._warmed
            )
        pool = self.pools[model]
        if not pool.targets:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TOKENIZER_WAIT_SECONDS):
                    await pool.keyer_settled.wait()
        return pool

    async def _await_discovery(self) -> None:
        await self.listed.wait()
        for monitor in list(self.monitors.values()):
            await monitor.probed.wait()
        # In a cluster, a router must be able to turn ready before any engine has.
        while self._settings.worker_urls and not self.can_serve:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        self.discovered.set()

    async def _retire(self, monitor: Monitor, testing: asyncio.Task[None]) -> None:
        """A pod that has gone may never close its connections, so their limits stay in force."""
        while True:
            await asyncio.sleep(self._settings.health_check_interval_secs)
            if not monitor.worker.exchanges:
                break
        testing.cancel()
        await monitor.worker.close()
        self._retiring.discard(monitor)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(seconds := self._settings.health_check_interval_secs)
            for monitor in (*self.monitors.values(), *self._retiring):
                monitor.enforce_time_limits()
            for pool in list(self.pools.values()):
                pool.tend(seconds)
                # A worker that has not answered yet may be loading this model.
                if pool.empty_for > FORGET_SECONDS and all(m.pool for m in self.monitors.values()):
                    await self.pools.pop(pool.model).close()
