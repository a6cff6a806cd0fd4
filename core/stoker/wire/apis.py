"""The engine's inference routes, and how they differ."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from stoker.errors import StokerError


class Shape(StrEnum):
    """The format of a request and of its answer. Several routes can share one."""

    CHAT = "chat"
    COMPLETION = "completion"
    RESPONSES = "responses"
    MESSAGES = "messages"
    GENERATE = "generate"
    #: Also the routes that give scores. The model reads, and writes nothing.
    EMBEDDING = "embedding"


#: SGLang 0.5.23 drops `cache_salt` and `extra_key` from these. 1.0.1 takes a salt on Messages.
UNSALTED = (Shape.MESSAGES, Shape.EMBEDDING)
#: How an isolated tenant's salt begins.
TENANT_SALT = "stoker-tenant:"


@dataclass(frozen=True, slots=True)
class Api:
    """One inference route of the engine."""

    path: str
    shape: Shape
    #: The body field that names a request, so that it can be aborted.
    id_field: str | None = "rid"
    #: False for a route that answers without running the model.
    computes: bool = True

    @property
    def takes_salt(self) -> bool:
        return self.shape not in UNSALTED

    @property
    def can_stream(self) -> bool:
        return self.computes and self.shape is not Shape.EMBEDDING


CHAT = Api("/v1/chat/completions", Shape.CHAT)
COMPLETIONS = Api("/v1/completions", Shape.COMPLETION)
RESPONSES = Api("/v1/responses", Shape.RESPONSES, id_field="request_id")
MESSAGES = Api("/v1/messages", Shape.MESSAGES, id_field=None)
COUNT_TOKENS = Api("/v1/messages/count_tokens", Shape.MESSAGES, id_field=None, computes=False)
GENERATE = Api("/generate", Shape.GENERATE)
EMBEDDINGS = Api("/v1/embeddings", Shape.EMBEDDING)
RERANK = Api("/v1/rerank", Shape.EMBEDDING, id_field=None)
SCORE = Api("/v1/score", Shape.EMBEDDING)
CLASSIFY = Api("/v1/classify", Shape.EMBEDDING)
TOKENIZE = Api("/v1/tokenize", Shape.COMPLETION, id_field=None, computes=False)
DETOKENIZE = Api("/v1/detokenize", Shape.COMPLETION, id_field=None, computes=False)
APIS = (
    CHAT, COMPLETIONS, RESPONSES, MESSAGES, COUNT_TOKENS, GENERATE, EMBEDDINGS,
    RERANK, SCORE, CLASSIFY, TOKENIZE, DETOKENIZE,
)  # fmt: skip
_MAX_SEQUENCES = 4096
_PROMPT_FIELDS = {
    "prompt": COMPLETIONS,
    "input": RESPONSES,
    "text": GENERATE,
    "input_ids": GENERATE,
}


def logged_request(row: dict[str, Any]) -> tuple[Api, dict[str, Any]]:
    """The route and the body in one row of a request log or of an OpenAI batch file."""
    body = next((row[name] for name in ("request", "body") if isinstance(row.get(name), dict)), row)
    for api in APIS:
        if row.get("url") == api.path:
            return api, body
    if "messages" in body:
        return MESSAGES if _is_anthropic(body) else CHAT, body
    for field, api in _PROMPT_FIELDS.items():
        if field in body:
            return api, body
    raise StokerError(f"no prompt here: expected one of messages, {', '.join(_PROMPT_FIELDS)}")


def _is_anthropic(body: dict[str, Any]) -> bool:
    blocks = [
        block
        for turn in _objects(body["messages"])
        for block in _objects(turn.get("content"))
        if block.get("type") in ("tool_use", "tool_result", "image")
    ]
    tools = [tool for tool in _objects(body.get("tools")) if "input_schema" in tool]
    return "system" in body or bool(blocks or tools)


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def is_true(value: Any) -> bool:
    """As the engine reads a flag."""
    if isinstance(value, str):
        return value.lower() in ("true", "1", "yes", "on", "t", "y")
    return bool(value == 1)


def sequences_of(shape: Shape, body: dict[str, Any]) -> int:
    """How many sequences the engine runs for it: one for each prompt and each sample."""
    if shape not in (Shape.CHAT, Shape.COMPLETION, Shape.GENERATE):
        return 1
    options: Any = body
    prompts = body.get("prompt") if shape is Shape.COMPLETION else None
    if shape is Shape.GENERATE:
        options, prompts = body.get("sampling_params"), body.get("input_ids") or body.get("text")
        options = options[0] if options and isinstance(options, list) else options
    sequences = 1
    if isinstance(options, dict) and (samples := options.get("n")):
        with suppress(TypeError, ValueError, OverflowError):  # the engine takes "2" and 2.0 too
            sequences = max(int(float(samples)), 1)
    if type(prompts) is list and prompts and type(prompts[0]) is not int:
        sequences *= len(prompts)
    return min(sequences, _MAX_SEQUENCES)


def answer_limit(shape: Shape, body: dict[str, Any]) -> int | None:
    """The most tokens that the request lets the engine write, if it says."""
    if shape is Shape.EMBEDDING:
        return 0
    if shape is Shape.GENERATE:
        sampling = body.get("sampling_params")
        limit = sampling.get("max_new_tokens") if isinstance(sampling, dict) else None
    else:
        limit = (
            body.get("max_completion_tokens")
            or body.get("max_output_tokens")
            or body.get("max_tokens")
        )
    if limit is None:
        return None
    try:
        # The engine takes 12.0 and "12" too.
        tokens = limit if type(limit) is int else msgspec.convert(limit, int, strict=False)
    except msgspec.ValidationError:
        return None
    return tokens if 0 <= tokens < 2**31 else None
