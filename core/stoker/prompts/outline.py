"""The text of a request that cannot be rendered, so that it still has a key.

An engine may accept what Stoker cannot read: a newer item type, or a template that only Stoker's
copy refuses. Its later turns should find the same replica all the same.
"""

from collections.abc import Iterator
from typing import Any

from stoker.prompts.chat import Rendered
from stoker.prompts.media import media_placeholder

_SHARED_FIELDS = ("tools", "system", "instructions")
_TURN_FIELDS = ("messages", "input", "prompt", "text")
# These never reach the model, and clients move or rewrite them between turns.
_UNSEEN = frozenset({"type", "id", "status", "cache_control", "signature"})


def outline(body: dict[str, Any]) -> Rendered:
    """Every string of the prompt, in order. Raises ValueError if there is no prompt."""
    turns = next((body[field] for field in _TURN_FIELDS if body.get(field)), None)
    if turns is None:
        raise ValueError("the request has no prompt")
    media: list[str] = []
    lines = [_line([body.get(field) for field in _SHARED_FIELDS], media)]
    length, opening = len(lines[0]), None
    for turn in turns if isinstance(turns, list) else [turns]:
        lines.append(_line(turn, media))
        if opening is None and isinstance(turn, dict) and turn.get("role") == "user":
            opening = length, length + len(lines[-1])
        length += len(lines[-1])
    text = "".join(lines).encode(errors="replace").decode()  # half a surrogate pair has no tokens
    return Rendered(text, opening, has_media=bool(media))


def _line(value: Any, media: list[str]) -> str:
    return " ".join(_strings(value, media)) + "\n"


def _strings(value: Any, media: list[str], kind: str = "") -> Iterator[str]:
    """`kind` is the kind of media that the enclosing names speak of, if any."""
    if isinstance(value, list):
        for item in value:
            yield from _strings(item, media, kind)
    elif isinstance(value, dict):
        kind = _media_kind(value.get("type")) or kind
        for name, item in value.items():
            if name in ("data", "url", "file_data", "image", "video", "image_url") and (
                isinstance(item, str) and (found := _media_kind(name) or kind)
            ):
                media.append(media_placeholder(found, item))
                yield media[-1]
            elif name not in _UNSEEN:
                yield from _strings(item, media, _media_kind(name) or kind)
    elif isinstance(value, str):
        yield value


def _media_kind(name: Any) -> str:
    if isinstance(name, str):
        for kind in ("image", "video", "audio"):
            if kind in name:
                return kind
        if name in ("document", "file", "input_file"):  # read as pictures of their pages
            return "image"
    return ""
