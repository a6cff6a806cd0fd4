"""Where each route takes a constraint on its output."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.errors import StokerError
from stoker.schemas.modes import Kind
from stoker.schemas.text import spell
from stoker.wire.apis import Shape

_BARE = ("json_schema", "regex", "ebnf", "structural_tag")
#: A request with none of these fields has no constraint.
FIELDS = frozenset(
    {*_BARE, "response_format", "sampling_params", "text", "output_config", "output_format"}
)


def inline_grammars(shape: Shape, body: dict[str, Any]) -> Iterator[str]:
    """Each grammar that the request spells out, as the engine's cache names it."""
    holders = body.get("sampling_params") if shape is Shape.GENERATE else body
    for holder in holders if isinstance(holders, list) else [holders]:
        for field in _BARE:
            if value := _at(holder, field):
                yield value if isinstance(value, str) else spell(value)
    for path in (
        ("response_format", "json_schema", "schema"),
        ("response_format", "json_schema", "schema_"),
        ("response_format", "schema"),
        ("text", "format", "schema"),
        ("output_config", "format", "schema"),
        ("output_format", "schema"),
    ):
        if (schema := _at(body, *path)) is not None:
            yield spell(schema)
    if _at(body, "response_format", "type") == "structural_tag":
        yield spell(body["response_format"])


def named_schema(shape: Shape, body: dict[str, Any]) -> str | None:
    """The name in a JSON Schema format that has no schema."""
    if shape is Shape.RESPONSES:
        outer = inner = _at(body, "text", "format")
    elif shape in (Shape.CHAT, Shape.COMPLETION):
        inner = _at(outer := body.get("response_format"), "json_schema")
    else:
        return None
    name = _at(inner, "name")
    is_bare = _at(outer, "type") == "json_schema" and _at(inner, "schema") is None
    return name if is_bare and isinstance(name, str) else None


def filled_in(shape: Shape, body: dict[str, Any], kind: Kind, grammar: str) -> dict[str, Any]:
    """The edits that put a grammar where `named_schema` found its name."""
    if kind is not Kind.JSON:
        if shape is Shape.RESPONSES:
            raise StokerError(f"the Responses API takes only JSON Schemas, and this is {kind}")
        return {"response_format": {"type": "text"}, kind.value: grammar}
    schema = {"schema": msgspec.Raw(grammar)}
    if shape is Shape.RESPONSES:
        return {"text": body["text"] | {"format": body["text"]["format"] | schema}}
    outer = body["response_format"]
    return {"response_format": outer | {"json_schema": outer["json_schema"] | schema}}


def _at(value: Any, *path: str) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value
