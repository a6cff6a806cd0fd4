"""JSON Schema tools. These names are public; the modules behind them are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.schemas.compatibility import Break, check
    from stoker.schemas.finding import Finding
    from stoker.schemas.grammar import Shown, show
    from stoker.schemas.linting import lint
    from stoker.schemas.sources import load
from stoker.schemas.modes import Mode
from stoker.schemas.text import SchemaError

__all__ = ["Break", "Finding", "Mode", "SchemaError", "Shown", "check", "lint", "load", "show"]
_HOMES = {
    "Break": "compatibility", "check": "compatibility", "Finding": "finding", "lint": "linting",
    "Shown": "grammar", "show": "grammar", "load": "sources",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    """Loaded on use: a router leaves this work to a child process, and saves the memory."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
