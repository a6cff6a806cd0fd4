"""One router: its parts put together, started and stopped."""

import asyncio
import os
from contextlib import AsyncExitStack
from typing import Self

from aiohttp import web

from stoker.errors import StokerError
from stoker.redis import connect
from stoker_router.admin import admin_application
from stoker_router.dispatch import Dispatcher
from stoker_router.fleet import Fleet
from stoker_router.intake import Intake
from stoker_router.keyers import Keyers
from stoker_router.metrics import Metrics
from stoker_router.peers import Peers
from stoker_router.routes import ClientRoutes
from stoker_router.settings import Settings
from stoker_router.tasks import Tasks


class Router:
    """Making one blocks while the tokenizers load. Entering it starts to serve."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.fleet = Fleet(settings, self.metrics, Keyers(settings))
        self.port = self.admin_port = 0
        self._redis = connect(settings.redis_url) if settings.redis_url else None
        self.peers = Peers(self._redis, self.fleet) if self._redis else None
        self._intake = Intake(settings, self.fleet)
        dispatcher = Dispatcher(self.fleet, settings.retry_max_retries, self.peers)
        self._routes = ClientRoutes(settings, self.fleet, self._intake, dispatcher, self.metrics)
        self._sites: list[web.TCPSite] = []
        self._parts = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as parts:
            parts.callback(self._intake.close)
            parts.push_async_callback(self.fleet.stop)
            self.fleet.start()
            if self._redis and (peers := self.peers):
                tasks = Tasks()
                parts.push_async_callback(self._redis.aclose)
                parts.push_async_callback(tasks.stop)
                tasks.start(peers.run())
                self.metrics.peers.set_function(lambda: peers.count)
            admin = admin_application(self.metrics, self._is_ready)
            self.admin_port = await self._listen(parts, admin, self.settings.prometheus_port)
            self.port = await self._listen(parts, self._routes.application(), self.settings.port)
            self._parts = parts.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.aclose()

    async def drain(self, delay: float) -> None:
        """Turn unready, serve on while balancers notice, then let open requests finish."""
        self._routes.draining = True
        await asyncio.sleep(delay)
        await self._sites[-1].stop()
        deadline = asyncio.get_running_loop().time() + self.settings.shutdown_grace_period_secs
        while self._routes.open_requests and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _is_ready(self) -> bool:
        return self.fleet.discovered.is_set() and not self._routes.draining

    async def _listen(self, parts: AsyncExitStack, app: web.Application, port: int) -> int:
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        parts.push_async_callback(runner.cleanup)
        site = web.TCPSite(runner, self.settings.host, port, backlog=4096)
        try:
            await site.start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StokerError(f"cannot listen on {self.settings.host}:{port}: {reason}") from None
        self._sites.append(site)
        return int(runner.addresses[0][1])
