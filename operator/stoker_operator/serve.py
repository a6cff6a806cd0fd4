"""The operator as a process: it waits for the Lease, and works while it holds it."""

import asyncio
import logging
import os
import signal
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial

import uvloop
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from stoker.kube.api import Kube
from stoker.registry.service import Registry
from stoker.runtime.reporting import configure_reporting
from stoker.runtime.service import measure_lag, raise_file_limit, serving
from stoker.runtime.tasks import Tasks
from stoker_operator.adapters.keeper import Keeper
from stoker_operator.controller import Controller
from stoker_operator.lease import LeaderLease, lease_name
from stoker_operator.metrics import Metrics
from stoker_operator.settings import OperatorSettings
from stoker_operator.warming.warmer import Warmer

log = logging.getLogger(__name__)


def serve(settings: OperatorSettings) -> None:
    configure_reporting(settings.log_level, settings.log_format, settings.sentry_dsn)
    raise_file_limit()

    async def until_signalled() -> None:
        work = asyncio.create_task(operate(settings))
        for kind in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(kind, work.cancel)
        with suppress(asyncio.CancelledError):
            await work

    uvloop.run(until_signalled())


async def operate(settings: OperatorSettings) -> None:
    metrics = Metrics()
    async with AsyncExitStack() as parts:
        registry = Registry.open(settings.redis_url, None)
        parts.push_async_callback(registry.close)
        kube = await Kube.connect(settings.namespace)
        parts.push_async_callback(kube.close)
        await parts.enter_async_context(
            serving(_admin(metrics), settings.host, settings.prometheus_port)
        )
        identity = f"{socket.gethostname()}_{os.urandom(4).hex()}"
        lease = LeaderLease(kube, lease_name(settings.release), identity, settings.lease_secs)
        parts.push_async_callback(lease.release)
        parts.push_async_callback((tasks := Tasks()).stop)
        # A standby keeps a copy too, and so can take over while Redis is away.
        tasks.supervise(registry.copy.follow)
        tasks.supervise(partial(measure_lag, metrics.loop_lag))
        while True:
            await lease.acquire()
            log.info("leading in the namespace %s", kube.namespace)
            with metrics.leader.track_inprogress():
                await _lead(settings, kube, registry, lease, metrics)
            metrics.stand_by()
            log.warning("the Lease could not be renewed; standing by")


async def _lead(
    settings: OperatorSettings, kube: Kube, registry: Registry, lease: LeaderLease, metrics: Metrics
) -> None:
    access = settings.redis_url, settings.api_key
    async with (
        Keeper(*access, settings.admin_api_key, kube.namespace) as keeper,
        Warmer(registry, *access, metrics, keeper.wait_until_loaded) as warmer,
    ):
        tasks = Tasks()
        try:
            Controller(kube, registry, warmer, keeper, metrics, settings.release).start(tasks)
            await lease.hold()  # a fault in this ends the process, and the standby takes over
        finally:
            await tasks.stop()


def _admin(metrics: Metrics) -> web.Application:
    async def ok(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    application = web.Application()
    application.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    application.router.add_get("/livez", ok)
    application.router.add_get("/readyz", ok)
    return application
