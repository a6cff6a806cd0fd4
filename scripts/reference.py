"""docs/reference.md, from the parser, the metrics, the resource and the chart's values."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from scripts.chart_values import Values
from scripts.schemas import fields_of, schema_of
from stoker_cli.flags import Parser
from stoker_cli.main import build_parser
from stoker_operator.adapter_resource import AdapterSpec, AdapterStatus
from stoker_operator.metrics import Metrics as OperatorMetrics
from stoker_operator.resource import Spec, Status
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
    for title, metrics in (("router", Metrics()), ("operator", OperatorMetrics())):
        yield f"## The {title}'s metrics\n\nAt `/metrics` on its admin port.\n"
        yield "| Name | Labels | Meaning |\n|---|---|---|"
        for metric, labels in metrics.labelled:
            (family,) = metric.describe()
            name = family.name + "_total" * (family.type == "counter")
            yield _row(f"`{name}`", ", ".join(labels), family.documentation)
        yield ""
    yield "## SchemaRegistry\n\n| Field | Default | Meaning |\n|---|---|---|"
    yield from _resource_rows("spec", schema_of(Spec))
    yield from _resource_rows("status", schema_of(Status))
    yield "\n## ModelAdapter\n\n| Field | Default | Meaning |\n|---|---|---|"
    yield from _resource_rows("spec", schema_of(AdapterSpec))
    yield from _resource_rows("status", schema_of(AdapterStatus))
    yield "\n## Chart values\n\n| Value | Default | Meaning |\n|---|---|---|"
    for path, meaning, value in fields_of(Values()):
        default = "" if isinstance(value, BaseModel) else f"`{json.dumps(value)}`"
        yield _row(
            f"`{'.'.join(path)}`", default if len(default) < 50 else "in values.yaml", meaning
        )


def _resource_rows(path: str, schema: dict[str, Any]) -> Iterator[str]:
    if "items" in schema:
        path, schema = f"{path}[]", schema["items"]
    for name, part in schema.get("properties", {}).items():
        if meaning := part.get("description"):
            is_shown = path.startswith("spec") and part.get("default") not in (None, [], {})
            default = (
                f"`{json.dumps(part['default'])}`" if is_shown and "properties" not in part else ""
            )
            choices = f" One of {', '.join(part['enum'])}." if "enum" in part else ""
            yield _row(f"`{path}.{name}`", default, meaning + choices)
            yield from _resource_rows(f"{path}.{name}", part)


def page() -> str:
    return "\n".join(_lines()) + "\n"
