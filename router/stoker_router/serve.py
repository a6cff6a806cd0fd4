"""The router as a process: logging, limits and signals."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from contextlib import suppress

import prometheus_client
import tokenizers
import uvloop
from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

from stoker_router.router import Router
from stoker_router.settings import Settings

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("stoker", "stoker_router"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    # Threads of its own would spin for CPU that the event loop needs.
    tokenizers.set_max_threads(1)
    # A thread that renders a large prompt hands the interpreter back this often.
    sys.setswitchinterval(0.001)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    router = Router(settings)
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_run(router))


async def _run(router: Router) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for kind in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(kind, signals.put_nowait, kind)
    async with router:
        host = router.settings.host
        log.info("serving on %s:%d, admin on %s:%d", host, router.port, host, router.admin_port)
        by_hand = await signals.get() == signal.SIGINT
        log.info("draining; a second signal stops at once")
        drained = asyncio.create_task(
            router.drain(0 if by_hand else router.settings.shutdown_delay_secs)
        )
        impatient = asyncio.create_task(signals.get())
        await asyncio.wait([drained, impatient], return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        impatient.cancel()


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with the bytes at fault, which may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | RequestPayloadError)
