"""Tool definitions as the engine hands them to a chat template."""

import re
from typing import Any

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


def template_tools(chat: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools, choice = chat.get("tools"), chat.get("tool_choice")
    if not tools or choice == "none":
        return None
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [template_tool(tool) for tool in tools] or None


def template_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {
        field: value
        for field, value in tool["function"].items()
        if field in _FUNCTION_FIELDS or (field in _FIELDS_KEPT_WHEN_SET and value is not None)
    }
    function.setdefault("description", None)
    function["parameters"] = _with_json_types(function.get("parameters"))
    if (deferred := tool.get("defer_loading")) is not None:
        function.setdefault("defer_loading", deferred)
    return {"type": tool.get("type", "function"), "function": function, "defer_loading": deferred}


def _with_json_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = schema.copy()
    for keyword, value in schema.items():
        if keyword == "type":
            many = isinstance(value, list)
            result[keyword] = (
                [*dict.fromkeys(map(_json_type, value))] if many else _json_type(value)
            )
        elif keyword in _NESTED_SCHEMAS:
            result[keyword] = _with_json_types(value)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: _with_json_types(item) for name, item in value.items()}
    return result


def _json_type(name: Any) -> Any:
    if not isinstance(name, str) or name in _JSON_TYPES:
        return name
    bare = name.partition("(")[0].strip().lower()
    if bare in _JSON_TYPES:
        return bare
    alias = _TYPE_ALIASES.fullmatch(bare)
    return alias.lastgroup if alias else name
