"""Progress on standard error: a bar in a terminal, and a line for each tenth elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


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
