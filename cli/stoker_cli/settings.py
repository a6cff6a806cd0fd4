"""Flags from a settings class, and the settings from the flags."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar

from stoker.scheduling.placement import Policy
from stoker_cli.flags import Parser, number

T = TypeVar("T")


def add_flags(parser: Parser, kind: Any) -> None:
    for setting in fields(kind):
        default, meta = setting.default, setting.metadata
        options: dict[str, Any] = {"metavar": meta["metavar"], "help": meta["help"]}
        if default is False:
            options = {"action": "store_true", "help": meta["help"]}
        elif isinstance(default, tuple):
            options |= {"nargs": "+", "action": "extend"}
        elif isinstance(default, Policy):
            options["type"] = _policy
        elif isinstance(default, int | float):
            options["type"] = number(type(default), *meta["range"])
        elif setting.type == int | None:
            options["type"] = number(int, *meta["range"])
        if default:
            options["help"] += (
                f" (default: {default:g})" if type(default) is float else f" (default: {default})"
            )
        parser.add_argument("--" + setting.name.replace("_", "-"), **options)


def settings_from(arguments: argparse.Namespace, kind: type[T]) -> T:
    given = {
        setting.name: tuple(value) if isinstance(value, list) else value
        for setting in fields(kind)  # type: ignore[arg-type]
        if (value := getattr(arguments, setting.name)) is not None
    }
    return kind(**given)


def _policy(name: str) -> Policy:
    try:
        return Policy.PREFIX if name.lower() == "cache_aware" else Policy(name.lower())
    except ValueError:
        known = ", ".join([*Policy, "cache_aware"])
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {known}") from None
