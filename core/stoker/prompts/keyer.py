"""One model's way from a request body to token ids and to a key."""

from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from stoker.prompts.blocks import (
    Chain,
    Key,
    Partition,
    extend,
    opening_at,
    pack,
    start_chain,
    tokens_before,
    tokens_in,
)
from stoker.prompts.chat import Rendered, media_placeholder, render_chat
from stoker.prompts.encoder import Encoder
from stoker.prompts.messages_api import chat_from_messages
from stoker.prompts.responses_api import chat_from_responses
from stoker.prompts.template import ChatTemplate
from stoker.wire.apis import UNSALTED, Shape

#: Used when the model's own template is unknown. It keeps everything that a prefix depends on.
PLAIN_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}"
    "{% if turn.tool_calls %}{{ turn.tool_calls | tojson }}{% endif %}{% endfor %}<assistant>"
)
_RAW_PROMPT_FIELDS = {Shape.COMPLETION: "prompt", Shape.GENERATE: "text", Shape.EMBEDDING: "input"}
_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
_SEED_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path", *_MEDIA_FIELDS})

Prompt = Rendered | str | list[int]


class Keyer:
    """Methods raise whatever a malformed body or a template makes them raise."""

    def __init__(
        self,
        encoder: Encoder,
        template: ChatTemplate | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        tool_template: ChatTemplate | None = None,
    ) -> None:
        self.encoder = encoder
        self.has_template = template is not None
        self._template = template or ChatTemplate(PLAIN_TEMPLATE, {})
        self._tool_template = tool_template or self._template
        self._template_arguments = template_arguments or {}

    def is_exact(self, shape: Shape) -> bool:
        """Whether its ids are the engine's, and not a stand-in made from the text."""
        return self.encoder.has_tokenizer and (self.has_template or shape in _RAW_PROMPT_FIELDS)

    def prompts(self, shape: Shape, body: dict[str, Any]) -> list[Prompt]:
        """The request's prompt, or each prompt of its batch."""
        if shape in _RAW_PROMPT_FIELDS:
            raw = body.get("input_ids") or body[_RAW_PROMPT_FIELDS[shape]]
            return raw if isinstance(raw, list) and not isinstance(raw[0], int) else [raw]
        if shape is not Shape.CHAT:
            body = self.as_chat(shape, body)
        elif body.get("input_ids"):
            return [body["input_ids"]]
        template = self._tool_template if body.get("tools") else self._template
        return [render_chat(body, template, self._template_arguments)]

    def as_chat(self, shape: Shape, body: dict[str, Any]) -> dict[str, Any]:
        if shape is Shape.CHAT:
            return body
        convert = chat_from_messages if shape is Shape.MESSAGES else chat_from_responses
        return convert(body, self._template.takes_inline_system)

    def tokens(self, prompt: Prompt) -> bytes:
        """The packed ids that the engine makes of a prompt."""
        encoder = self.encoder
        if isinstance(prompt, Rendered):
            return encoder.encode(prompt.text) + encoder.encode(prompt.continued)
        if isinstance(prompt, str):
            return encoder.raw_prefix + encoder.encode(prompt) + encoder.raw_suffix
        return pack(prompt)

    def key(self, shape: Shape, body: dict[str, Any], model: str, adapter: str = "") -> Key:
        """A batch has its first prompt's blocks, and the tokens that the whole of it computes."""
        seed = _seed(shape, body, model, adapter)
        first, *others = self.prompts(shape, body)
        key = self._key(seed, first)
        for other in others:
            sibling = self._key(seed, other)
            shared = len(commonprefix([key.blocks, sibling.blocks]))  # noqa: RUF071
            key.longest = max(key.longest or key.tokens, sibling.tokens)
            key.tokens += sibling.tokens - tokens_in(shared)
        return key

    def _key(self, chain: Chain, prompt: Prompt) -> Key:
        encoder = self.encoder
        opening = None
        if isinstance(prompt, Rendered):
            chain, blocks, opening = encoder.walk(chain, prompt.text, prompt.opening)
            if prompt.continued:
                chain, more, _ = encoder.walk(chain, prompt.continued)
                blocks += more
        elif isinstance(prompt, str):
            chain, blocks, _ = encoder.walk(extend(chain, encoder.raw_prefix)[0], prompt)
        else:
            chain, blocks = extend(chain, pack(prompt))
        if opening is None and not blocks:
            opening = opening_at(chain)
        return Key(tokens_before(chain), blocks, opening)


def partition_of(shape: Shape, body: dict[str, Any], adapter: str) -> Partition:
    if shape is not Shape.MESSAGES:
        adapter = adapter or _first(body.get("lora_path"))
    if shape in UNSALTED:
        return Partition(adapter)
    extra_key = _first(body.get("extra_key"))
    if shape is Shape.GENERATE:
        extra_key += "".join(media_placeholder(body[f]) for f in _MEDIA_FIELDS if body.get(f))
    return Partition(adapter, _first(body.get("cache_salt")), extra_key)


def _seed(shape: Shape, body: dict[str, Any], model: str, adapter: str) -> Chain:
    if _SEED_FIELDS.isdisjoint(body):
        return start_chain(model, adapter)
    return start_chain(model, *partition_of(shape, body, adapter))


def _first(value: Any) -> str:
    """These fields hold one value, or one for each prompt of a batch."""
    if value and isinstance(value, list):
        value = value[0]
    return str(value) if value else ""
