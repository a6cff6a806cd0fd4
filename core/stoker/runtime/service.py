"""What Stoker's long-running processes share."""

import asyncio
import os
import resource
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from time import monotonic

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram

from stoker.errors import StokerError


def lag_histogram(registry: CollectorRegistry) -> Histogram:
    about = "How late the event loop runs a timer."
    buckets = (0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 1, 5)
    return Histogram("stoker_loop_lag_seconds", about, buckets=buckets, registry=registry)


async def measure_lag(lag: Histogram) -> None:
    while True:
        due = monotonic() + 0.25
        await asyncio.sleep(0.25)
        lag.observe(max(monotonic() - due, 0))


def raise_file_limit() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


@asynccontextmanager
async def serving(application: web.Application, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        with binding(host, port):
            await web.TCPSite(runner, host, port).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@contextmanager
def binding(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StokerError(f"cannot listen on {host}:{port}: {reason}") from None
