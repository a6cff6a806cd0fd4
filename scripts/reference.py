"""Print docs/reference.md, from the command's parser and the router's metrics."""

import argparse
from collections.abc import Iterator

from stoker_cli.flags import Parser
from stoker_cli.main import build_parser
from stoker_router.metrics import Metrics

_HEAD = """\
# Reference

`make generate` writes this page from the code.

Every flag is also a variable: `--worker-urls a b` is `STOKER_WORKER_URLS="a b"`. The flag wins.
A command exits with 2 on bad input, after one line that names the cause.
"""


def _commands(parser: Parser) -> Iterator[Parser]:
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for child in groups[0].choices.values() if groups else ():
        yield from _commands(child)
    if not groups:
        yield parser


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _lines() -> Iterator[str]:
    yield _HEAD
    for command in _commands(build_parser()):
        yield f"## `{command.prog}`\n\n{command.description}\n\n| Argument | Meaning |\n|---|---|"
        for action in command._actions[1:]:
            value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
            words = [*action.option_strings[-1:], value + "..." * (action.nargs in ("+", "*"))]
            shown = isinstance(action.default, str | int | float) and action.nargs != 0
            default = f" (default: {action.default})" if shown else ""
            yield _row(f"`{' '.join(words).strip()}`", f"{action.help}{default}")
        yield ""
    yield "## Metrics\n\nAt `/metrics` on the admin port.\n"
    yield "| Name | Labels | Meaning |\n|---|---|---|"
    for metric, labels in Metrics().labelled:
        (family,) = metric.describe()
        name = family.name + "_total" * (family.type == "counter")
        yield _row(f"`{name}`", ", ".join(labels), family.documentation)


def page() -> str:
    return "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    print(page(), end="")
