"""Tool definitions as the engine hands them to a chat template."""

import re
from typing import Any

import orjson

from stoker.prompts.dialect import Release

#: Set in a chat that came from the Responses route, where the engine repairs no tool's schema.
KEEP_SCHEMAS = "stoker: keep schemas"
_DEFINITIONS = ("$defs", "definitions")
_FUNCTION_FIELDS = ("description", "name", "parameters")
_FIELDS_KEPT_WHEN_SET = ("strict", "defer_loading")
_JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "array", "object", "null"})
_SIZED = r"(?:[\d\[< \t].*)?"
_TYPE_ALIASES = re.compile(
    "(?P<string>str|text|(?:var)?char|enum|uuid|date|datetime|time|timestamp"
    "|(?:var)?binary|blob|bytea|bytes)"
    "|(?P<boolean>bool)"
    f"|(?P<integer>(?:big|small|tiny)int|(?:u?int|long|short|unsigned){_SIZED})"
    f"|(?P<number>double|decimal|real|numeric|(?:num|float){_SIZED})"
    f"|(?P<array>arr|tuple|set|list{_SIZED})"
    f"|(?P<object>map|dict{_SIZED})"
)
_NAMED_SCHEMAS = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
)
_NESTED_SCHEMAS = frozenset({
    "anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not", "if", "then",
    "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties",
})  # fmt: skip


def template_tools(chat: dict[str, Any], release: Release) -> list[dict[str, Any]] | None:
    tools, choice = chat.get("tools"), chat.get("tool_choice")
    if not tools or choice == "none":
        return None
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    repair = KEEP_SCHEMAS not in chat
    return [template_tool(tool, release, repair) for tool in tools] or None


def template_tool(tool: dict[str, Any], release: Release, repair: bool = True) -> dict[str, Any]:
    function = {
        field: value
        for field, value in tool["function"].items()
        if field in _FUNCTION_FIELDS or (field in _FIELDS_KEPT_WHEN_SET and value is not None)
    }
    function.setdefault("description", None)
    schema = function.setdefault("parameters", None)
    if repair:
        buried: list[tuple[str, dict[str, Any]]] = []
        schema = function["parameters"] = _with_json_types(schema, buried)
        if buried and release is Release.V1_0_1:
            _lift_definitions(schema, buried)
    if release is Release.V0_5_22:  # it has one order of keys, and always has `strict`
        function = {**dict.fromkeys(_FUNCTION_FIELDS), "strict": False, **function}
    result = {"type": tool.get("type", "function"), "function": function}
    if (deferred := tool.get("defer_loading")) is not None:
        function.setdefault("defer_loading", deferred)
    if deferred is not None or release is not Release.V1_0_1:
        result["defer_loading"] = deferred
    return result


def _with_json_types(schema: Any, definitions: list[tuple[str, dict[str, Any]]]) -> Any:
    """A copy with `int` as `integer`, and so on. Each `$defs` in it is added to `definitions`."""
    if isinstance(schema, list):
        return [_with_json_types(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = schema.copy()
    for keyword, value in schema.items():
        if keyword == "type":
            if isinstance(value, list):
                result[keyword] = [*dict.fromkeys(map(_json_type, value))]
            elif isinstance(value, str) and value not in _JSON_TYPES:
                result[keyword] = _json_type(value)
        elif keyword in _NESTED_SCHEMAS:
            result[keyword] = _with_json_types(value, definitions)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            named = {name: _with_json_types(item, definitions) for name, item in value.items()}
            result[keyword] = named
            if keyword in _DEFINITIONS:
                definitions.append((keyword, named))
    return result


def _lift_definitions(schema: dict[str, Any], buried: list[tuple[str, dict[str, Any]]]) -> None:
    """Copy to the root what `#/$defs/...` refers to, when a schema was embedded in another."""
    for keyword in _DEFINITIONS:
        if keyword in schema:
            continue
        found = {name: item for k, named in buried if k == keyword for name, item in named.items()}
        references = re.compile(rf'"\$ref":"#/{re.escape(keyword)}/([^"/]+)')
        used = set(references.findall(orjson.dumps(schema).decode())) if found else set()
        if lifted := {name: item for name, item in found.items() if name in used}:
            schema[keyword] = lifted


def _json_type(name: Any) -> Any:
    if not isinstance(name, str) or name in _JSON_TYPES:
        return name
    bare = name.partition("(")[0].strip().lower()
    if bare in _JSON_TYPES:
        return bare
    alias = _TYPE_ALIASES.fullmatch(bare)
    return alias.lastgroup if alias else name
