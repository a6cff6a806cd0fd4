"""An argument parser whose errors are one line, and whose flags are also variables."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from stoker.errors import StokerError


class Parser(argparse.ArgumentParser):
    """An argument parser for one of the commands."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise StokerError(f"{message} (see {self.prog} --help)")

    def command(self, run: Callable[[argparse.Namespace], int | None]) -> None:
        self.set_defaults(run=run, parser=self)

    def flags(self) -> list[argparse.Action]:
        return [
            action for action in self._actions if action.option_strings and action.dest != "help"
        ]

    def words_from_environment(self, given: Sequence[str]) -> list[str]:
        """`STOKER_WORKER_URLS="a b"` stands for `--worker-urls a b`, unless that flag is given."""
        words = []
        named = {word.partition("=")[0] for word in given}
        for action in self.flags():
            value = os.environ.get(variable_for(action), "").strip()
            # Kubernetes sets STOKER_PORT=tcp://... in every pod beside a Service named stoker.
            if not value or value.startswith("tcp://") or named & set(action.option_strings):
                continue
            flag = action.option_strings[-1]
            if action.nargs == 0:
                words += [] if value.lower() in ("0", "false", "no", "off") else [flag]
            elif action.nargs == "+":
                words += [f"{flag}={item}" for item in value.replace(",", " ").split()]
            else:
                words.append(f"{flag}={value}")
        return words


def variable_for(action: argparse.Action) -> str:
    return f"STOKER_{action.dest.upper()}"


def number(kind: type, least: float = 0, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        what = "a whole number" if kind is int else "a number"
        limits = f"from {least:g} to {most:g}" if most < 2**63 else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} {limits}")

    return parse


def lazy(module: str, function: str) -> Callable[[argparse.Namespace], int | None]:
    """Import a command's code only when it runs, so that `--help` is quick."""
    return lambda arguments: getattr(import_module(module), function)(arguments)
