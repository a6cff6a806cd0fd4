"""A chat request as text, after the rewrites that the engine makes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from stoker.prompts.template import ChatTemplate
from stoker.prompts.tools import template_tool, template_tools

_MEDIA_PARTS = ("image_url", "video_url", "audio_url", "input_audio")
_OPTIONAL_FIELDS = ("tool_call_id", "name", "phase", "reasoning_content")
_ARGUMENT_FIELDS = frozenset({"reasoning", "reasoning_effort", "chat_template_kwargs"})
_TAIL_CHARS = 48


class Rendered(NamedTuple):
    text: str
    #: The offsets at which the first user message, and the message before it, end: (before, it).
    opening: tuple[int, int] | None = None
    #: An answer to be continued. The engine tokenizes it apart from the rest.
    continued: str = ""


def render_chat(
    chat: dict[str, Any], template: ChatTemplate, default_arguments: Mapping[str, Any]
) -> Rendered:
    messages = [_message(message, template.takes_parts) for message in chat["messages"]]
    continued = ""
    last = messages[-1]
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if chat.get("continue_final_message"):
            continued = messages.pop()["content"]
        else:
            messages[-1] = {"role": "user", "content": last["content"]}
    tools = template_tools(chat)
    arguments = _template_arguments(chat, default_arguments)
    try:
        text = template.render(messages, tools, arguments)
    except Exception:
        if not tools:
            raise
        text = template.render(messages, [tool["function"] for tool in tools], arguments)
    return Rendered(text, _find_opening(text, messages), continued)


def media_placeholder(media: Any) -> str:
    """Stands for an image or clip. A URL counts as its own text and is never fetched."""
    return f"<media {xxh3_64_hexdigest(orjson.dumps(media))}>"


def _template_arguments(chat: dict[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
    if _ARGUMENT_FIELDS.isdisjoint(chat):
        return defaults
    reasoning = chat.get("reasoning") or {}
    effort = reasoning.get("effort") or chat.get("reasoning_effort")
    arguments = dict(defaults)
    if effort is not None:
        arguments["reasoning_effort"] = effort
    if effort is not None or reasoning.get("enabled"):
        arguments["thinking"] = arguments["enable_thinking"] = effort != "none"
    arguments.update(chat.get("chat_template_kwargs") or ())
    return arguments


def _message(message: dict[str, Any], takes_parts: bool) -> dict[str, Any]:
    role = message["role"].lower()
    content = message.get("content")
    if isinstance(content, list):
        content = _content(content, as_parts=takes_parts and role != "tool")
    result: dict[str, Any] = {"role": role, "content": "" if content is None else content}
    if role == "user" or len(message) == 1 + ("content" in message):
        return result
    for field in _OPTIONAL_FIELDS:
        if message.get(field) is not None:
            result[field] = message[field]
    if message.get("tool_calls") is not None:
        result["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
    if message.get("tools") is not None:
        result["tools"] = [template_tool(tool) for tool in message["tools"]]
    return result


def _content(parts: list[dict[str, Any]], as_parts: bool) -> str | list[dict[str, str]]:
    texts = [
        part["text"] if kind == "text" else media_placeholder(part[kind])
        for part in parts
        if (kind := part["type"]) == "text" or kind in _MEDIA_PARTS
    ]
    return [{"type": "text", "text": text} for text in texts] if as_parts else " ".join(texts)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments")
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": {
            "name": call["function"].get("name"),
            "arguments": orjson.loads(arguments) if isinstance(arguments, str) else arguments,
        },
    }


def _find_opening(text: str, messages: list[dict[str, Any]]) -> tuple[int, int] | None:
    """Follow the messages through the text, each by its last few characters."""
    position = 0
    for message in messages:
        content = message["content"]
        if not isinstance(content, str):
            content = content[-1]["text"] if content else ""
        content = content.strip()
        tail = content[-_TAIL_CHARS:]
        found = text.find(tail, position + len(content) - len(tail))
        if message["role"] == "user":
            return (position, found + len(tail)) if found >= 0 else None
        if found >= 0:
            position = found + len(tail)
    return None
