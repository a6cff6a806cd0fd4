"""An OpenAI Responses request as the chat request that the engine turns it into."""

from typing import Any

from stoker.prompts.chat import media_placeholder

_DEVELOPER_LABEL = "Developer instructions:\n"


def chat_from_responses(body: dict[str, Any], inline_system: bool) -> dict[str, Any]:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[dict[str, Any]] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    for message in filter(None, map(_chat_message, items)):
        if messages and message["role"] == messages[-1]["role"] == "assistant":
            _merge_into(messages[-1], message)
        else:
            messages.append(message)

    system = [message for message in messages if message["role"] == "system"]
    if system and not inline_system:
        texts = [part["text"] for message in system for part in _parts(message["content"])]
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": "\n\n".join(texts)}, *others]

    choice = body.get("tool_choice")
    named = isinstance(choice, dict) and "name" in choice
    return {
        "messages": messages,
        "tools": [_tool(tool) for tool in body.get("tools") or () if tool["type"] == "function"],
        "tool_choice": {"function": choice} if named else "none" if choice == "none" else "auto",
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def _chat_message(item: dict[str, Any]) -> dict[str, Any] | None:
    match item.get("type"):
        case "function_call" | "custom_tool_call":
            function = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
            call = {"id": item.get("call_id") or item.get("id"), "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            output = "".join(part.get("text", "") for part in _parts(item.get("output")))
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case "reasoning":
            parts = item.get("summary") or item.get("content") or ()
            thought = "\n".join(part["text"] for part in parts)
            return {"role": "assistant", "reasoning_content": thought} if thought else None
    role, content = item["role"], item.get("content")
    if isinstance(content, list):
        content = [
            {"type": "text", "text": part["text"] if "text" in part else media_placeholder(part)}
            for part in content
        ]
    if role != "developer":
        return {"role": role, "content": content}
    if isinstance(content, str):
        return {"role": "system", "content": _DEVELOPER_LABEL + content}
    first, *others = _parts(content)
    labelled = {"type": "text", "text": _DEVELOPER_LABEL + first["text"]}
    return {"role": "system", "content": [labelled, *others]}


def _parts(content: str | list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _merge_into(turn: dict[str, Any], more: dict[str, Any]) -> None:
    """Consecutive assistant items are one turn."""
    for field, separator in (("content", "\n\n"), ("reasoning_content", "\n"), ("tool_calls", "")):
        old, new = turn.get(field), more.get(field)
        if not old or not new:
            turn[field] = old or new
        elif isinstance(old, str) and isinstance(new, str):
            turn[field] = old + separator + new
        else:
            turn[field] = _parts(old) + _parts(new)


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {field: tool.get(field) for field in ("name", "description", "parameters")}
    return {"function": {**function, "strict": tool.get("strict", False)}}
