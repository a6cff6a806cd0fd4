"""An OpenAI Responses request as the chat request that the engine turns it into."""

import base64
import zlib
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

import orjson

from stoker.prompts.dialect import Dialect
from stoker.prompts.template import ChatTemplate
from stoker.prompts.tools import KEEP_SCHEMAS

Json = dict[str, Any]
_DEVELOPER_LABEL = "Developer instructions:"
_PACKED_REASONING = "sglang-reasoning-v1."
# Packed reasoning is compressed, and is unpacked to at most this many times its size. Prose
# shrinks to about a third.
_MAX_EXPANSION = 16
#: The engine shows a custom tool to the model as a function with these parameters.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


def chat_from_responses(body: Json, template: ChatTemplate, dialect: Dialect) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    # Each turn as the items that it is made of, and the phase and fields that they have so far.
    turns: list[tuple[list[Json], Json]] = []
    for item in items:
        if (message := _chat_message(item, dialect)) is None:
            continue
        if turns and _is_same_turn(turns[-1][1], message, dialect):
            turns[-1][0].append(message)
            turns[-1][1].update(message)
        else:
            turns.append(([message], message.copy()))
    messages = [run[0] if len(run) == 1 else _merged(run, latest) for run, latest in turns]
    if instructions := body.get("instructions"):
        messages.insert(0, {"role": "system", "content": instructions})

    system = [message for message in messages if message["role"] == "system"]
    if system and not template.takes_inline_system:
        texts = [p["text"] for m in system for p in _parts(m.get("content")) if "text" in p]
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": "\n\n".join(texts)}, *others]

    tools = [tool for tool in body.get("tools") or () if tool["type"] in ("function", "custom")]
    reasoning = body.get("reasoning")
    return {
        "messages": messages,
        "tools": [_tool(tool) for tool in tools],
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "reasoning_effort": None if reasoning is None else reasoning.get("effort", "medium"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        KEEP_SCHEMAS: True,
    }


def _chat_message(item: Json, dialect: Dialect) -> Json | None:
    match item.get("type"):
        case "function_call":
            return _call(item, _arguments(item.get("arguments")))
        case "custom_tool_call":
            return _call(item, {"input": item.get("input") or ""})
        case "function_call_output" | "custom_tool_call_output":
            output = _output(item.get("output"), dialect.is_v1 and bool(dialect.multimodal))
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case "reasoning":
            thought = _thought(item)
            return {"role": "assistant", "reasoning_content": thought} if thought else None
    message = {name: item[name] for name in ("role", "content", "phase") if item.get(name)}
    content = item.get("content")
    if isinstance(content, list):
        content = message["content"] = [_part(part) for part in content]
    if item["role"] == "developer":
        message |= {"role": "system", "content": _labelled(content)}
    return message


def _call(item: Json, arguments: Json) -> Json:
    function = {"name": item["name"], "arguments": arguments}
    call = {"id": item.get("call_id") or item.get("id"), "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _arguments(given: Any) -> Json:
    """Arguments that were cut off count as none."""
    with suppress(orjson.JSONDecodeError):
        given = orjson.loads(given) if isinstance(given, str) else given
    return given if isinstance(given, dict) else {}


def _output(output: Any, keeps_images: bool) -> str | list[Json]:
    parts = _parts(output)
    if not keeps_images or not any(part.get("image_url") for part in parts):
        return "".join(part.get("text", "") for part in parts)
    kept: list[Json] = []
    for are_images, group in groupby(parts, lambda part: bool(part.get("image_url"))):
        run = list(group)
        kept += map(_part, run) if are_images else _parts(_output(run, keeps_images=False))
    return kept


def _thought(item: Json) -> str:
    for field in ("summary", "content"):
        if texts := [part["text"] for part in item.get(field) or () if part.get("text")]:
            return "\n".join(texts)
    packed = item.get("encrypted_content") or ""
    if packed.startswith(_PACKED_REASONING):
        with suppress(ValueError, zlib.error):
            data = base64.urlsafe_b64decode(packed.removeprefix(_PACKED_REASONING))
            thought = zlib.decompressobj().decompress(data, _MAX_EXPANSION * len(packed))
            return thought.decode(errors="ignore")
    return ""


def _part(part: Json) -> Json:
    if part["type"] in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text", "")}
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": part["image_url"]}
    return part


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"{_DEVELOPER_LABEL}\n{content}"
    for at, part in enumerate(content):
        if "text" in part:
            return [*content[:at], *_parts(_labelled(part["text"])), *content[at + 1 :]]
    return [*_parts(_DEVELOPER_LABEL), *content]


def _parts(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _is_same_turn(turn: Json, more: Json, dialect: Dialect) -> bool:
    """Consecutive assistant items are one turn, unless they belong to different phases."""
    return turn["role"] == more["role"] == "assistant" and (
        turn.get("phase") == more.get("phase")
        or turn.keys() == {"role", "reasoning_content"}
        or (dialect.is_v1 and turn.get("phase") == "commentary" and "tool_calls" in more)
    )


def _merged(run: list[Json], latest: Json) -> Json:
    def given(field: str) -> list[Any]:
        return [message[field] for message in run if message.get(field)]

    contents = given("content")
    texts = list(takewhile(lambda content: isinstance(content, str), contents))
    content: str | list[Json] = "\n\n".join(texts)
    if others := contents[len(texts) :]:
        content = [part for each in (content or None, *others) for part in _parts(each)]
    return latest | {
        "content": content,
        "reasoning_content": "\n".join(given("reasoning_content")) or None,
        "tool_calls": [call for calls in given("tool_calls") for call in calls] or None,
    }


def _tool(tool: Json) -> Json:
    function = {field: tool.get(field) for field in ("name", "description", "parameters")}
    if tool["type"] == "custom":
        texts = [tool.get("description")]
        if (grammar := tool.get("format") or {}).get("type") == "grammar":
            syntax, definition = grammar.get("syntax") or "lark", grammar.get("definition") or ""
            texts.append(f"The payload must conform to this {syntax} grammar:\n{definition}")
        function["description"] = "\n\n".join(filter(None, texts)) or None
        function["parameters"] = _CUSTOM_PARAMETERS
    return {"function": {**function, "strict": tool.get("strict", False)}}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    name = choice.get("name") or (choice.get("function") or {}).get("name")
    is_named = name and choice.get("type") in ("function", "custom")
    return {"function": {"name": name}} if is_named else "auto"
