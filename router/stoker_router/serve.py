"""The router as a process: logging, limits and signals."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import tokenizers
import uvloop

from stoker.runtime.reporting import configure_reporting
from stoker.runtime.service import raise_file_limit
from stoker_router.peers.channel import Seat
from stoker_router.processes.supervisor import STOP_SIGNALS, supervise
from stoker_router.router import Router
from stoker_router.settings import Settings

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    if settings.processes > 1:
        supervise(settings, _serve_one)
    else:
        _serve_one(settings)


def _serve_one(
    settings: Settings, seat: Seat | None = None, parent: Connection | None = None
) -> None:
    configure_reporting(settings.log_level, settings.log_format, settings.sentry_dsn)
    # Threads of its own would spin for CPU that the event loop needs.
    tokenizers.set_max_threads(1)
    # A thread that renders a large prompt hands the interpreter back this often.
    sys.setswitchinterval(0.001)
    raise_file_limit()
    router = Router(settings, seat)
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_run(router, parent))


async def _run(router: Router, parent: Connection | None) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    if parent:
        loop.add_reader(parent, _take_signal, parent, signals)
    else:
        for kind in STOP_SIGNALS:
            loop.add_signal_handler(kind, signals.put_nowait, kind)
    async with router:
        settings = router.settings
        addresses = settings.host, router.port, settings.admin_host, router.admin_port
        if parent:
            parent.send(None)
        else:
            log.info("serving on %s:%d, admin on %s:%d", *addresses)
        if not (router.fleet.monitors or settings.service_discovery):
            log.warning("no workers: give --worker-urls, or POST them to the admin port's /workers")
        by_hand = await signals.get() == signal.SIGINT
        log.info("draining; a second signal stops at once")
        drained = asyncio.create_task(
            router.drain(0 if by_hand else router.settings.shutdown_delay_secs)
        )
        impatient = asyncio.create_task(signals.get())
        await asyncio.wait([drained, impatient], return_when=asyncio.FIRST_COMPLETED)
        if parent and not impatient.done():
            await router.server.close()  # an idle connection would bring more requests
            with suppress(OSError):  # the parent is gone
                parent.send(None)
                await impatient
        drained.cancel()
        impatient.cancel()


def _take_signal(parent: Connection, signals: asyncio.Queue[signal.Signals]) -> None:
    try:
        signals.put_nowait(parent.recv())
    except (EOFError, OSError):  # the parent was killed, and its successor will need the port
        asyncio.get_running_loop().remove_reader(parent)
        signals.put_nowait(signal.SIGINT)
