"""`stoker router`"""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from stoker.placement.choice import Policy
from stoker_cli.flags import Parser, number
from stoker_router.settings import Settings


def register(add: Callable[..., Parser]) -> None:
    about = "send each request to the replica that holds its prefix"
    parser = add("router", help=about, description=f"Serve the engines' APIs, and {about}.")
    parser.command(_run)
    for setting in fields(Settings):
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
        if default:
            options["help"] += (
                f" (default: {default:g})" if type(default) is float else f" (default: {default})"
            )
        parser.add_argument("--" + setting.name.replace("_", "-"), **options)


def _policy(name: str) -> Policy:
    try:
        return Policy.PREFIX if name.lower() == "cache_aware" else Policy(name.lower())
    except ValueError:
        known = ", ".join([*Policy, "cache_aware"])
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {known}") from None


def _run(arguments: argparse.Namespace) -> None:
    given: dict[str, Any] = {
        setting.name: tuple(value) if isinstance(value, list) else value
        for setting in fields(Settings)
        if (value := getattr(arguments, setting.name)) is not None
    }
    settings = Settings(**given)
    from stoker_router.serve import serve

    serve(settings)
