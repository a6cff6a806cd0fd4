"""Streams with reasoning and tool calls, in SGLang's forms. Each has ids and a time of its own."""

import json
from itertools import count
from uuid import uuid4

from stoker.wire.apis import Shape

THOUGHT, TEXT = "Two cities, so two calls.", 'I will look at "both".'
CALLS = [("weather", '{"city": "Zürich"}'), ("time", '{"city": "Oslo"}')]
DONE = b"data: [DONE]\n\n"
_clock = count(1_800_000_000)


def agent_stream(shape, size=5, thought=THOUGHT, text=TEXT, calls=CALLS):
    """A list of events, whose deltas have `size` characters."""

    def cut(whole):
        return [whole[at : at + size] for at in range(0, len(whole), size)]

    write = {Shape.CHAT: _chat, Shape.MESSAGES: _messages, Shape.RESPONSES: _responses}[shape]
    events = write(cut(thought), cut(text), [(name, cut(whole)) for name, whole in calls])
    if shape is Shape.CHAT:
        return [*map(data, events), DONE]
    if shape is Shape.RESPONSES:
        events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return [b"event: %b\n%b" % (event["type"].encode(), data(event)) for event in events]


def data(event):
    return b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()


def _chat(thought, text, calls):
    head = {"id": uuid4().hex, "object": "chat.completion.chunk", "created": next(_clock)}
    head["model"] = "m"

    def chunk(finish=None, **delta):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=piece) for piece in thought)
    yield from (chunk(content=piece) for piece in text)
    for index, (name, pieces) in enumerate(calls):
        call_id = f"call_{uuid4().hex}"
        for piece in pieces:
            call = {"id": call_id, "index": index, "type": "function"}
            yield chunk(tool_calls=[call | {"function": {"name": name, "arguments": piece}}])
            call_id = name = None
    yield chunk("tool_calls")
    usage = {"prompt_tokens": 90, "completion_tokens": 40, "total_tokens": 130}
    yield head | {"choices": [], "usage": usage}


def _messages(thought, text, calls):
    message = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": "m"}
    usage = {"input_tokens": 90, "output_tokens": 0}
    yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
    blocks = [
        ({"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", thought),
        ({"type": "text", "text": ""}, "text_delta", "text", text),
    ]
    for name, pieces in calls:
        block = {"type": "tool_use", "id": f"call_{uuid4().hex}", "name": name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", pieces))
    for index, (block, kind, field, pieces) in enumerate(each for each in blocks if each[3]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for piece in pieces:
            delta = {"type": kind, field: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": "tool_use"}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 40}}
    yield {"type": "message_stop"}


def _responses(thought, text, calls):
    response = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": next(_clock)}
    response |= {"model": "m", "status": "in_progress", "output": []}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.in_progress", "response": response}
    items = [
        ({"type": "reasoning", "summary": []}, "reasoning_text", thought),
        ({"type": "message", "role": "assistant"}, "output_text", text),
    ]
    for name, pieces in calls:
        item = {"type": "function_call", "call_id": f"call_{uuid4().hex}", "name": name}
        items.append((item, "function_call_arguments", pieces))
    output = []
    for item, kind, pieces in (each for each in items if each[2]):
        output.append((yield from _item(item | {"id": uuid4().hex}, len(output), kind, pieces)))
    usage = {"input_tokens": 90, "output_tokens": 40, "total_tokens": 130}
    ending = {"status": "completed", "output": output, "usage": usage}
    yield {"type": "response.completed", "response": response | ending}


def _item(item, index, kind, pieces):
    whole, place = "".join(pieces), {"item_id": item["id"], "output_index": index}
    is_call = item["type"] == "function_call"
    empty = item | ({"arguments": ""} if is_call else {"content": []})
    yield {"type": "response.output_item.added", "output_index": index, "item": empty}
    if not is_call:
        place["content_index"], part = 0, {"type": kind, "text": ""}
        yield {"type": "response.content_part.added", "part": part} | place
    yield from ({"type": f"response.{kind}.delta", "delta": piece} | place for piece in pieces)
    yield {"type": f"response.{kind}.done", "arguments" if is_call else "text": whole} | place
    item |= {"arguments": whole} if is_call else {"content": [{"type": kind, "text": whole}]}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
    return item
