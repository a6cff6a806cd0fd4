"""Pictures, video and sound in a prompt: what stands for them in a key, and how long they are."""

import re
from collections.abc import Mapping
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from stoker.prompts.blocks import Key, Opening, depth_of

#: The tokens that each kind takes up in a key. They are fixed, so that every router makes the same
#: blocks. Too few would undervalue a cached picture; too many hide the text that follows it.
NOMINAL_TOKENS = {"image": 1536, "video": 8192, "audio": 768}
PLACEHOLDER = re.compile(r"<(image|video|audio) [0-9a-f]{16}>")
# Models differ a hundredfold in what a picture costs. Past this, an answer's usage is not believed.
_MAX_SCALE = 32
# How far each answer moves the estimate: more follows a change sooner, less is steadier.
_LEARNING_RATE = 0.25


def media_placeholder(kind: str, source: Any) -> str:
    """Names one picture or clip by its content. A URL counts as its text and is never fetched."""
    return f"<{kind} {xxh3_64_hexdigest(orjson.dumps(source))}>"


class MediaKey(Key):
    """The key of a prompt with media, with what is needed to correct their estimated size."""

    __slots__ = ("media_tokens", "text_tokens")
    text_tokens: int
    #: The nominal tokens of each kind.
    media_tokens: Mapping[str, int]


class MediaSizes:
    """Learns what one model's media really cost, from the prompt tokens that answers report."""

    def __init__(self) -> None:
        #: Real tokens for each nominal one, by kind.
        self._scales: dict[str, float] = {}

    def resized(self, nominal: Key, media_tokens: Mapping[str, int]) -> MediaKey:
        """The same key with the best estimate of its length, and no blocks past that."""
        text_tokens = nominal.tokens - sum(media_tokens.values())
        tokens = text_tokens + round(self._estimate(media_tokens))
        blocks, opening = nominal.blocks[: depth_of(tokens)], nominal.opening
        if opening and opening.tokens > tokens:
            opening = Opening(opening.digest, len(blocks), tokens)
        key = MediaKey(tokens, blocks, opening)
        key.text_tokens, key.media_tokens = text_tokens, media_tokens
        return key

    def learn(self, key: MediaKey, prompt_tokens: int) -> None:
        error = (prompt_tokens - key.text_tokens) / self._estimate(key.media_tokens)
        for kind in key.media_tokens:
            known = self._scales.get(kind)
            scale = error if known is None else known * (1 + _LEARNING_RATE * (error - 1))
            self._scales[kind] = min(max(scale, 1 / _MAX_SCALE), _MAX_SCALE)

    def _estimate(self, media_tokens: Mapping[str, int]) -> float:
        return sum(tokens * self._scales.get(kind, 1) for kind, tokens in media_tokens.items())
