"""Print what may hold other people's text: no markup is read, and no control code gets through."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def visible(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class Terminal:
    """Prints lines and tables, in which users' text is never markup."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 200

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(visible(text), style=style, soft_wrap=True)

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A column whose name starts with # holds numbers."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for name in columns:
            justify = "right" if name[0] == "#" else "left"
            table.add_column(name.lstrip("#"), justify=justify, overflow="fold")  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*(f"{c:,}" if isinstance(c, int) else visible(c) for c in row))
        if table.rows:
            self._console.print(table)
