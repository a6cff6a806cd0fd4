"""An Anthropic Messages request as the chat request that the engine turns it into."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from stoker.prompts.chat import media_placeholder


def chat_from_messages(body: dict[str, Any], inline_system: bool) -> dict[str, Any]:
    system = [text for text in _texts(body.get("system") or "") if text.strip()]
    turns = body["messages"]
    if not inline_system:
        late = (turn["content"] for turn in turns if turn["role"] == "system")
        system += [text.strip() for content in late for text in _texts(content) if text.strip()]
        turns = [turn for turn in turns if turn["role"] != "system"]
    messages = [{"role": "system", "content": "\n".join(system)}] if system else []
    for turn in turns:
        messages += _chat_messages(turn)

    chat: dict[str, Any] = {
        "messages": messages,
        "tools": [_tool(tool) for tool in body.get("tools") or () if "input_schema" in tool],
    }
    match body.get("tool_choice"):
        case {"type": "none"}:
            chat["tool_choice"] = "none"
        case {"type": "tool", "name": name}:
            chat["tool_choice"] = {"function": {"name": name}}
    arguments = chat["chat_template_kwargs"] = {}
    if thinking := body.get("thinking"):
        arguments["thinking"] = arguments["enable_thinking"] = thinking["type"] != "disabled"
    if effort := (body.get("output_config") or {}).get("effort"):
        arguments["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return chat


def _texts(content: str | list[dict[str, Any]]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content if block["type"] == "text"]


def _content(blocks: str | list[dict[str, Any]]) -> str | list[dict[str, str]]:
    if isinstance(blocks, str):
        return blocks
    texts = [
        block["text"] if block["type"] == "text" else media_placeholder(block.get("source"))
        for block in blocks
        if block["type"] in ("text", "image", "search_result")
    ]
    if len(texts) <= 1:
        return "".join(texts)
    return [{"type": "text", "text": text} for text in texts]


def _chat_messages(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    role, blocks = turn["role"], turn["content"]
    if isinstance(blocks, str):
        yield {"role": role, "content": blocks}
    elif role == "user":
        for are_results, run in groupby(blocks, lambda block: block["type"] == "tool_result"):
            if not are_results:
                yield {"role": role, "content": _content(list(run))}
                continue
            for result in run:
                content = _content(result.get("content") or "")
                yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": content}
    else:
        calls = [
            {"id": use["id"], "function": {"name": use["name"], "arguments": use["input"] or {}}}
            for use in blocks
            if use["type"] == "tool_use"
        ]
        yield {"role": role, "content": _content(blocks), "tool_calls": calls or None}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = tool["input_schema"]
    function = {
        "name": tool["name"],
        "description": tool.get("description") or "",
        "parameters": parameters if "type" in parameters else {**parameters, "type": "object"},
        "strict": tool.get("strict", False),
    }
    return {"function": function, "defer_loading": tool.get("defer_loading")}
