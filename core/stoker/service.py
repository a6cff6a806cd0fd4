"""What Stoker's long-running processes share."""

import logging
import os
import resource
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import prometheus_client
from aiohttp import web
from aiohttp.http import HttpProcessingError

from stoker.errors import StokerError


def configure_reporting(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("stoker", "stoker_router", "stoker_operator"):
        logging.getLogger(package).setLevel(level.upper())
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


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


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with the bytes at fault, which may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
