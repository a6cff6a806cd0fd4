"""Ask another replica for the rest of an answer, and make its events fit the first part."""

from dataclasses import dataclass
from typing import Any

import orjson

from stoker.prompts.blocks import TOKEN_BYTES, unpack
from stoker.prompts.encoder import Encoder
from stoker.wire.apis import Shape
from stoker.wire.transcript import Said

DONE = b"data: [DONE]\n\n"
_DEFAULT_LIMITS = {Shape.CHAT: None, Shape.COMPLETION: 16, Shape.GENERATE: 128}
# With any of these, the answer depends on a state that its text does not hold, or says more.
_BEYOND_TEXT = frozenset({
    "regex", "ebnf", "json_schema", "structural_tag", "stop_regex", "echo", "top_logprobs",
    "beam_width", "session_params", "custom_logit_processor", "input_embeds", "require_reasoning",
    "watermark",
})  # fmt: skip
_TAIL_CHARACTERS = 256
_UNKNOWN_FORM = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


def can_continue(shape: Shape, fields: dict[str, Any]) -> bool:
    if shape not in _DEFAULT_LIMITS:
        return False
    options = fields
    if shape is Shape.GENERATE:
        if not isinstance(sampling := fields.get("sampling_params") or {}, dict):
            return False
        options = fields | sampling
    if any(
        v and (name in _BEYOND_TEXT or name.startswith("return_")) for name, v in options.items()
    ):
        return False
    if options.get("n") not in (None, 1) or options.get("best_of") not in (None, 1):
        return False
    if (options.get("response_format") or {"type": "text"}) != {"type": "text"}:
        return False
    if shape is Shape.CHAT:
        calls_tools = fields.get("tools") and fields.get("tool_choice") != "none"
        return not (calls_tools or fields.get("logprobs") or fields.get("input_ids"))
    prompt = _raw_prompt(shape, fields)[1]
    is_single = isinstance(prompt, str) or (isinstance(prompt, list) and _are_ids(prompt))
    return is_single and fields.get("logprobs") is None


@dataclass(frozen=True, slots=True)
class Continuation:
    shape: Shape
    said: Said
    #: The tokens of what was said.
    written: int
    #: To the original request. None if nothing is left to write.
    edits: dict[str, Any] | None
    is_cumulative: bool

    def splice(self, events: bytes) -> bytes:
        """The new replica's events, as the first one would have sent them."""
        return b"".join(self._spliced(event) for event in events.split(b"\n\n") if event)

    def ending(self, prompt_tokens: int | None) -> bytes:
        """The last events, when only they are missing. Give the count if usage was asked for."""
        first, events = self.said.first, []
        if self.shape is not Shape.GENERATE:
            if not self.said.is_finished:
                part: dict[str, Any] = {"delta": {}} if self.shape is Shape.CHAT else {"text": ""}
                choice = {"index": 0, **part, "logprobs": None, "finish_reason": "length"}
                events.append(first | {"choices": [choice]})
            if prompt_tokens is not None and not self.said.has_usage:
                usage = {"prompt_tokens": prompt_tokens, "completion_tokens": self.written}
                usage["total_tokens"] = prompt_tokens + self.written
                events.append(first | {"choices": [], "usage": usage})
        return b"".join(map(_event, events)) + DONE

    def _spliced(self, event: bytes) -> bytes:
        try:
            document = orjson.loads(event.removeprefix(b"data:"))
            if "error" not in document:
                if self.shape is Shape.GENERATE:
                    self._fit_generated(document)
                elif not self._fit_chunk(document):
                    return b""
                return _event(document)
        except _UNKNOWN_FORM:
            pass  # the end mark, or a form that we do not know
        return event + b"\n\n"

    def _fit_chunk(self, chunk: dict[str, Any]) -> bool:
        """Returns whether the client still needs it."""
        chunk |= {name: self.said.first.get(name) for name in ("id", "created")}
        if usage := chunk.get("usage"):
            self._fit_counts(usage, usage.get("prompt_tokens_details") or {})
        for choice in chunk["choices"]:
            if (delta := choice.get("delta") or {}).pop("role", None):
                return any(delta.values()) or bool(choice.get("finish_reason"))
        return True

    def _fit_generated(self, event: dict[str, Any]) -> None:
        meta, first = event["meta_info"], self.said.first["meta_info"]
        if self.is_cumulative:
            event["text"] = self.said.text + event["text"]
            event["output_ids"] = self.said.ids + event["output_ids"]
        meta["id"], meta["prompt_tokens"] = first["id"], first["prompt_tokens"] + self.written
        self._fit_counts(meta, meta)
        if "length" in (meta["finish_reason"] or ()):
            meta["finish_reason"]["length"] += self.written

    def _fit_counts(self, counts: dict[str, Any], details: dict[str, Any]) -> None:
        """What was said was prompt to the new replica, and is answer to the client."""
        counts["prompt_tokens"] -= self.written
        counts["completion_tokens"] += self.written
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], counts["prompt_tokens"])


def continuation(
    shape: Shape, fields: dict[str, Any], said: Said, encoder: Encoder | None, is_cumulative: bool
) -> Continuation | None:
    """None if there is no way to ask. Without a tokenizer, each event counts as one token."""
    try:
        return _continuation(shape, fields, said, encoder, is_cumulative)
    except _UNKNOWN_FORM:
        return None


def _continuation(
    shape: Shape, fields: dict[str, Any], said: Said, encoder: Encoder | None, is_cumulative: bool
) -> Continuation | None:
    if encoder and said.ids and encoder.decode(said.ids[-4:]).endswith("\ufffd"):
        # The last token holds the first bytes of a character that the client has not got.
        if not is_cumulative:
            return None
        said = said._replace(ids=unpack(encoder.encode(said.text)))
    name, prompt = _raw_prompt(shape, fields)
    before = prompt[-_TAIL_CHARACTERS:] if isinstance(prompt, str) else ""
    edits: dict[str, Any] = {}
    if shape is Shape.CHAT:
        messages, before = _before_the_answer(fields)
        messages.append({"role": "assistant", "content": before + said.text})
        edits = {"messages": messages, "continue_final_message": True}
    elif isinstance(prompt, str):
        edits[name] = prompt + said.text
    elif shape is Shape.GENERATE:
        edits[name] = prompt + said.ids
    elif encoder:
        edits[name] = prompt + unpack(encoder.encode(said.text))
    else:
        return None
    if shape is Shape.GENERATE:
        written = len(said.ids)
    elif encoder:  # the first token may join what stands before it
        written = (
            max(len(encoder.encode(before + said.text)) - len(encoder.encode(before)), 0)
            // TOKEN_BYTES
        )
    else:
        written = said.events
    limits = _limits_left(shape, fields, written)
    is_over = said.is_finished or limits is None
    if is_over and shape is Shape.GENERATE and not said.is_finished:
        return None
    return Continuation(
        shape, said, written, None if is_over else edits | (limits or {}), is_cumulative
    )


def _before_the_answer(chat: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """The messages as the engine took them, and the beginning of the answer that they gave."""
    *earlier, last = chat["messages"]
    content = last.get("content") or ""
    if str(last.get("role")).lower() != "assistant":
        return [*earlier, last], ""
    if not isinstance(content, str):
        content = " ".join(part.get("text") or "" for part in content)
    if chat.get("continue_final_message"):
        return earlier, content
    return [*earlier, {"role": "user", "content": content}], ""


def _limits_left(shape: Shape, fields: dict[str, Any], written: int) -> dict[str, Any] | None:
    """None when no token is left."""
    is_raw = shape is Shape.GENERATE
    options = (fields.get("sampling_params") or {}) if is_raw else fields
    most = "max_new_tokens" if is_raw else "max_tokens"
    if shape is Shape.CHAT and fields.get("max_completion_tokens"):
        most = "max_completion_tokens"
    limit = options.get(most, _DEFAULT_LIMITS[shape])
    edits = {}
    if limit is not None:
        edits[most] = int(float(limit)) - written
        if edits[most] <= 0:
            return None
    if least := options.get(name := "min_new_tokens" if is_raw else "min_tokens"):
        edits[name] = max(int(float(least)) - written, 0)
    return {"sampling_params": options | edits} if is_raw else edits


def _raw_prompt(shape: Shape, fields: dict[str, Any]) -> tuple[str, Any]:
    name = "prompt"
    if shape is Shape.GENERATE:
        name = "input_ids" if fields.get("input_ids") else "text"
    return name, None if shape is Shape.CHAT else fields.get(name)


def _are_ids(prompt: list[Any]) -> bool:
    return bool(prompt) and type(prompt[0]) is int


def _event(document: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(document)
