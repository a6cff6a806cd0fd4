"""Read a stream's events as what they add to the answer, whatever the route."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from stoker.wire.apis import Shape

DONE = b"data: [DONE]\n\n"
#: What reading an event or a request raises when it has a form that we do not know.
UNKNOWN_FORM = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
ROLE, CONTENT, FINISH = "role", "content", "finish_reason"

Document = dict[str, Any]


class Part(NamedTuple):
    """One thing that an event adds: some text, or a step such as the start of a tool call."""

    #: Where the text goes, or which step it is. Two equal answers have equal keys.
    key: tuple[Any, ...]
    #: Empty for a step.
    text: str = ""
    #: The object and the field that it is in, so that it can be cut out of its event.
    place: tuple[Document, str] | None = None
    #: The random ids that it gives out and that later events repeat.
    ids: tuple[str | None, ...] = ()


def split_events(events: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each event's `event:` line, if it has one, and its data. Comments are left out."""
    for event in events.split(b"\n\n"):
        name, mark, data = event.partition(b"data:")
        if mark and not name.startswith(b":"):
            yield name, data.strip()


def write_event(document: Document, name: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (name, orjson.dumps(document))


def parts_of(shape: Shape, event: Document) -> list[Part]:
    """For any route but `/generate`. Raises one of `UNKNOWN_FORM`."""
    if shape is Shape.MESSAGES:
        return list(_messages_parts(event))
    if shape is Shape.RESPONSES:
        return list(_responses_parts(event))
    return [part for choice in event["choices"] for part in _choice_parts(choice)]


def _choice_parts(choice: Document) -> Iterator[Part]:
    yield from _text((CONTENT,), choice, "text")
    delta = choice.get("delta") or {}
    if delta.get(ROLE):
        yield Part((ROLE,), place=(delta, ROLE))
    for field in delta:
        if field not in (ROLE, "tool_calls"):
            yield from _text((field,), delta, field)
    for call in delta.get("tool_calls") or ():
        index, function = call["index"], call["function"]
        if call.get("id"):
            yield Part(("call", index), place=(call, "id"))
        if function.get("name"):
            yield Part(("name", index, function["name"]), place=(function, "name"))
        yield from _text(("arguments", index), function, "arguments")
    if choice.get(FINISH):
        yield Part((FINISH, choice[FINISH]), place=(choice, FINISH))


def _messages_parts(event: Document) -> Iterator[Part]:
    match event["type"]:
        case "content_block_delta":
            (field,) = event["delta"].keys() - {"type"}
            yield from _text((event["index"], field), event["delta"], field)
        case "content_block_start":
            yield Part((event["index"], _without(event["content_block"], "id")))
        case "ping":
            pass
        case kind:
            yield Part((kind, event.get("index"), event.get("delta")))


def _responses_parts(event: Document) -> Iterator[Part]:
    if event["type"].endswith(".delta"):
        indexes = (event.get(name) for name in ("output_index", "content_index", "summary_index"))
        yield from _text((event["type"], *indexes), event, "delta")
        return
    item, response = event.get("item") or {}, event.get("response") or {}
    step = _without(event, "sequence_number", "item_id", "item", "response")
    ids = response.get("id"), item.get("id"), item.get("call_id")
    yield Part((step, _without(item, "id", "call_id")), ids=ids)


def _text(key: tuple[Any, ...], holder: Document, field: str) -> Iterator[Part]:
    if text := holder.get(field):
        if not isinstance(text, str):
            raise TypeError(f"{field} is not text")
        yield Part(key, text, (holder, field))


def _without(document: Document, *names: str) -> Document:
    return {name: value for name, value in document.items() if name not in names}
