"""One router: its parts put together, started and stopped."""

import asyncio
from contextlib import AsyncExitStack
from time import monotonic
from typing import Self

from stoker.hot.store import HotStore
from stoker.prompts.keyer import Keyer
from stoker.prompts.loading import ModelFiles
from stoker.registry.api import quarantined
from stoker.registry.quarantine import Quarantine
from stoker.registry.service import Registry
from stoker.runtime.checks import Check
from stoker.runtime.redis import connect, disconnect
from stoker.runtime.service import binding, measure_lag, serving
from stoker.runtime.tasks import Tasks
from stoker.wire.reports import ServerInfo
from stoker_router.admin.checkup import examine
from stoker_router.admin.routes import Admin
from stoker_router.admin.status import status_of
from stoker_router.api.constrain import Constraints
from stoker_router.api.intake import Intake
from stoker_router.api.routes import ClientRoutes
from stoker_router.fleet.fleet import Fleet
from stoker_router.fleet.keyers import Keyers
from stoker_router.metrics import Metrics
from stoker_router.observe.learner import Learner
from stoker_router.observe.observer import Observer
from stoker_router.peers.peers import Peers
from stoker_router.proxy.dispatch import Dispatcher
from stoker_router.proxy.grammars import Grammars
from stoker_router.proxy.retries import Retries
from stoker_router.proxy.waiting import Admission
from stoker_router.settings import Settings
from stoker_router.tenancy.tenants import Tenants


class Router:
    """Making one blocks while the tokenizers load. Entering it starts to serve."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self._tenants = tenants = Tenants(settings, self.metrics)
        self.fleet = Fleet(
            settings, self.metrics, Keyers(settings.tokenizer_path, settings.chat_template)
        )
        self.port = self.admin_port = 0
        self._redis = connect(settings.redis_url) if settings.redis_url else None
        self.peers = Peers(self._redis, self.fleet, tenants) if self._redis else None
        self._intake = Intake(settings, self.fleet)
        self._tasks = Tasks()
        self.registry = registry = Registry.open(
            settings.redis_url,
            settings.schemas_dir,
            settings.xgrammar_python,
            settings.max_schema_size,
        )
        grammars = Grammars(Quarantine(registry, self._tasks))
        constraints = Constraints(registry, grammars, settings.registered_schemas_only)
        self._learner = None
        if self._redis and settings.learn:
            self._learner = Learner(HotStore(self._redis), settings)
        self._observer = Observer(settings, self.metrics, self._learner, self._tasks)
        admission, retries = Admission(settings, self.metrics), Retries(settings.retry_max_retries)
        dispatcher = Dispatcher(
            self.fleet, admission, retries, self.peers, grammars, self._observer
        )
        self.front = ClientRoutes(
            settings,
            tenants,
            self.fleet,
            self._intake,
            dispatcher,
            self.metrics,
            registry,
            constraints,
        ).front
        self._admin = Admin(
            settings, self.metrics, self._is_ready, registry, grammars, self._status, self._checkup
        )
        self.metrics.registry_up.set_function(lambda: registry.copy.problem is None)
        self.metrics.quarantined.set_function(lambda: len(quarantined(registry)))
        self._parts = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as parts:
            parts.callback(self._intake.close)
            if traces := self._observer.traces:
                parts.push_async_callback(asyncio.to_thread, traces.close)
            parts.push_async_callback(self.fleet.stop)
            self.fleet.start()
            if self._redis and (peers := self.peers):
                parts.push_async_callback(disconnect, self._redis)
                self._tasks.start(peers.run())
                self.metrics.peers.set_function(lambda: peers.count)
            parts.push_async_callback(self.registry.close)
            parts.push_async_callback(self._tasks.stop)
            self._tasks.start(self.registry.copy.follow())
            self._tasks.start(measure_lag(self.metrics.loop_lag))
            if self.settings.keys_file:
                self._tasks.start(self._tenants.follow_file())
            if self._learner:
                self._tasks.start(self._learner.save_forever())
            if self.settings.service_discovery:
                await self._discover_pods(parts)
            await self._open_admin_port(parts)
            await self._open_client_port(parts)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.aclose()

    async def drain(self, delay: float) -> None:
        """Turn unready, serve on while balancers notice, then let open requests finish."""
        self.front.draining = True
        await asyncio.sleep(delay)
        self._server.close()
        deadline = monotonic() + self.settings.shutdown_grace_period_secs
        while self.front.is_busy and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _status(self, shows_text: bool) -> object:
        routers = 1 + (self.peers.count if self.peers else 0)
        return status_of(self.fleet, self.registry, self.metrics, routers, shows_text)

    async def _checkup(self) -> list[Check]:
        async def keyer_for(info: ServerInfo) -> Keyer:
            pool = self.fleet.pools.get(info.served_model_name)
            return pool.keyer if pool else ModelFiles().keyer()

        return await examine([each.worker for each in self.fleet.monitors.values()], keyer_for)

    def _is_ready(self) -> bool:
        has_looked = self.fleet.discovered.is_set() and self.registry.copy.settled.is_set()
        return has_looked and not self.front.draining

    async def _discover_pods(self, parts: AsyncExitStack) -> None:
        # The client takes 20 MiB, which a router outside Kubernetes is spared.
        from stoker.kube.api import Kube
        from stoker_router.fleet.discovery import Discovery

        kube = await Kube.connect(self.settings.service_discovery_namespace)
        parts.push_async_callback(kube.close)
        parts.push_async_callback(self._tasks.stop)
        discovery = Discovery(kube, self.settings, self.fleet)
        self._tasks.start(discovery.pods.follow())
        self._tasks.start(discovery.run())

    async def _open_admin_port(self, parts: AsyncExitStack) -> None:
        address = self.settings.host, self.settings.prometheus_port
        self.admin_port = await parts.enter_async_context(
            serving(self._admin.application, *address)
        )

    async def _open_client_port(self, parts: AsyncExitStack) -> None:
        loop = asyncio.get_running_loop()
        address = self.settings.host, self.settings.port
        with binding(*address):
            self._server = await loop.create_server(self.front.new_client, *address, backlog=4096)
        parts.push_async_callback(self.front.close)
        parts.callback(self._server.close)
        self.port = self._server.sockets[0].getsockname()[1]
        self._tasks.start(self._drop_silent_clients())

    async def _drop_silent_clients(self) -> None:
        while True:
            await asyncio.sleep(5)
            self.front.drop_silent(monotonic())
