"""An Anthropic Messages request as the chat request that the engine turns it into."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from stoker.prompts.dialect import Dialect
from stoker.prompts.template import ChatTemplate

Json = dict[str, Any]
#: What each reasoning parser puts around earlier thinking, where that is not `<think>`.
_THINK_MARKS = {
    "apertus2509": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "cohere_command4": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "ernie55": ("<ernie:think>", "</ernie:think>"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|>"),
    "kimi": ("◁think▷", "◁/think▷"),
    "minimax-m3": ("<mm:think>", "</mm:think>"),
    "mistral": ("[THINK]", "[/THINK]"),
}


def chat_from_messages(body: Json, template: ChatTemplate, dialect: Dialect) -> Json:
    turns = _without_cleared(body["messages"]) if dialect.is_v1 else body["messages"]
    system = [text for text in _texts(body.get("system") or "") if text]
    if isinstance(body.get("system"), str) and not body["system"].strip():
        system = []
    if not template.takes_inline_system:
        # 0.5.23 moves every system turn to the top. 1.0.1 moves only those that lead.
        moved = list(takewhile(_is_system, turns) if dialect.is_v1 else filter(_is_system, turns))
        system += filter(None, map(_system_text, moved))
        turns = turns[len(moved) :] if dialect.is_v1 else [t for t in turns if not _is_system(t)]
    messages: list[Json] = [{"role": "system", "content": "\n".join(system)}] if system else []
    for are_system, group in groupby(turns, _is_system):
        run = list(group)
        if are_system and not template.takes_inline_system:
            _add_notes(messages, run)
            continue
        for turn in run:
            if isinstance(turn["content"], str):
                messages.append({"role": turn["role"], "content": turn["content"]})
            else:
                messages += _chat_messages(turn, template, dialect)

    tools = [_tool(tool, dialect) for tool in body.get("tools") or () if "input_schema" in tool]
    chat: Json = {"messages": messages, "tools": tools}
    match body.get("tool_choice"):
        case {"type": "none"}:
            chat["tool_choice"] = "none"
        case {"type": "tool", "name": name}:
            chat["tool_choice"] = {"function": {"name": name}}
    arguments = chat["chat_template_kwargs"] = {}
    if (thinking := body.get("thinking")) and dialect.reasoning_parser:
        thinks = thinking["type"] != "disabled"
        arguments["thinking"] = arguments["enable_thinking"] = thinks
        if dialect.reasoning_parser == "mistral":
            arguments["reasoning_effort"] = "medium" if thinks else "none"
    if effort := (body.get("output_config") or {}).get("effort"):
        arguments["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return chat


def _is_system(turn: Json) -> bool:
    return bool(turn["role"] == "system")


def _without_cleared(turns: list[Json]) -> list[Json]:
    """A system turn can ask to be dropped once the user has spoken again."""
    last_user = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return [
        turn
        for at, turn in enumerate(turns)
        if at > last_user or turn.get("clear_at") != "next_user_message"
    ]


def _texts(content: str | list[Json]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content if block["type"] == "text"]


def _system_text(turn: Json) -> str:
    return "\n".join(filter(None, map(str.strip, _texts(turn["content"]))))


def _add_notes(messages: list[Json], turns: list[Json]) -> None:
    """Late system turns that the template cannot show join the message before them."""
    notes = [f"<system>{text}</system>" for text in map(_system_text, turns) if text]
    if not notes:
        return
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": ""})
    if isinstance(content := messages[-1]["content"], list):
        content += map(_text_part, notes)
    else:
        messages[-1]["content"] = "\n\n".join([content, *notes] if content else notes)


def _chat_messages(turn: Json, template: ChatTemplate, dialect: Dialect) -> Iterator[Json]:
    role, blocks = turn["role"], turn["content"]
    message: Json = {"role": role}
    parts: list[Json] = []
    thoughts = "\n".join(b["thinking"] for b in blocks if b["type"] == "thinking" and b["thinking"])
    if thoughts and role == "assistant":
        # Without a reasoning parser, the engine drops earlier thinking.
        parser = dialect.reasoning_parser
        may_pass_field = parser is not None and (dialect.is_v1 or parser == "response_template")
        if dialect.renders_in_code or (may_pass_field and template.reads_reasoning):
            message["reasoning_content"] = thoughts
        elif parser:
            start, end = _THINK_MARKS.get(parser, ("<think>", "</think>"))
            parts.append(_text_part(f"{start}{thoughts}\n{end}"))
    for block in blocks:
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block.get("input") or {}}
            message.setdefault("tool_calls", []).append({"id": block["id"], "function": function})
        elif block["type"] == "tool_result" and role == "user":
            if parts:
                yield {"role": role, "content": _content(parts)}
            parts = []
            yield from _tool_messages(block)
        elif block["type"] == "tool_result":
            texts = (part["text"] for part in _result_parts(block) if "text" in part)
            parts.append(_text_part("Tool result: " + "\n".join(texts)))
        elif part := _part(block):
            parts.append(part)
    if parts or role != "user":
        yield message | {"content": _content(parts)}


def _tool_messages(result: Json) -> Iterator[Json]:
    """References to tools go in messages of their own."""
    call_id = result.get("tool_use_id") or result.get("id") or ""
    runs = groupby(_result_parts(result), lambda part: part["type"] == "tool_reference")
    for content in [_content(list(run)) for _, run in runs] or [""]:
        yield {"role": "tool", "tool_call_id": call_id, "content": content}


def _result_parts(result: Json) -> Iterator[Json]:
    content = result.get("content") or []
    for block in [_text_part(content)] if isinstance(content, str) else content:
        if block["type"] == "tool_reference":
            yield {"type": "tool_reference", "name": block.get("tool_name") or block.get("name")}
        elif (part := _part(block)) and part.get("text") != "":
            yield part


def _part(block: Json) -> Json | None:
    match block:
        case {"type": "text"}:
            return _text_part(block["text"])
        case {"type": "image", "source": {"type": "base64", "data": data} as source} if data:
            url = f"data:{source.get('media_type', 'image/png')};base64,{data}"
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"url": url}} if url:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "search_result"}:
            source = block.get("source")
            if isinstance(source, dict):
                source = source.get("url") or source.get("text")
            content = "\n".join(filter(None, _texts(block.get("content") or "")))
            fields = {"Title": block.get("title"), "Source": source, "Content": content}
            text = "\n".join(f"{name}: {value}" for name, value in fields.items() if value)
            return _text_part(text) if text else None
    return None


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


def _tool(tool: Json, dialect: Dialect) -> Json:
    parameters, description = tool["input_schema"], tool.get("description")
    function = {"name": tool["name"]}
    if description is not None or not dialect.is_v1:
        function["description"] = description or ""
    function["parameters"] = parameters if "type" in parameters else parameters | {"type": "object"}
    function["strict"] = tool.get("strict", False)
    return {"function": function, "defer_loading": tool.get("defer_loading")}
