"""Background work that ends with its owner."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


class Tasks:
    """Unlike a task group, one task's failure is logged and leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def stop(self) -> None:
        # A task group, or a library's `wait_for`, can swallow a cancellation.
        while running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=0.1)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)


async def together(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run them all. The first failure ends the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set or the time is up. Clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


async def in_daemon_thread(function: Callable[..., T], *arguments: Any) -> T:
    """For a call that may hang, such as a download: it must not keep the process from exiting."""
    result: Future[T] = Future()

    def call() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except Exception as error:
                result.set_exception(error)

    await asyncio.to_thread(threading.Thread(target=call, daemon=True).start)
    return await asyncio.wrap_future(result)
