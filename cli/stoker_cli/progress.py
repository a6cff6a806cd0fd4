"""Progress on standard error: a bar in a terminal, and a line for each tenth elsewhere."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")
_SECONDS_BETWEEN_COUNTS = 3


def counted(items: Iterable[T], what: str) -> Iterator[T]:
    """For work of unknown length. Short work says nothing."""
    due = monotonic() + _SECONDS_BETWEEN_COUNTS
    for done, item in enumerate(items):
        if monotonic() > due:
            due = monotonic() + _SECONDS_BETWEEN_COUNTS
            print(f"{done:,} {what} so far", file=sys.stderr)
        yield item


@contextmanager
def progress(total: int) -> Iterator[Callable[..., None]]:
    console = Console(stderr=True, markup=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)
        done = 0

        def step(what: str = "") -> None:
            nonlocal done
            done += 1
            bar.update(task, completed=done, description=escape(what))
            if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                console.print(f"{done}/{total} {what}")

        yield step
