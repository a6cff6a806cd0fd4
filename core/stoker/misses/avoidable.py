"""Finds avoidable misses: prompts that are nearly an earlier one, but differ from it early.

The manual calls what differs, such as a timestamp in a system prompt, a prefix breaker.
"""

import heapq
from collections import Counter, OrderedDict
from typing import NamedTuple

from stoker.misses.divergence import Divergence, Prompt, common_length, diverge, shingles
from stoker.prompts.blocks import TOKEN_BYTES
from stoker.prompts.encoder import Encoder

#: A request with fewer new tokens is not worth a look.
MIN_NEW_TOKENS = 128
MAX_CHARS = 8 * 2**20
# More hashes and candidates find the most similar prompt more surely, and cost more CPU.
_HASHES_PER_PROMPT = 24
_CANDIDATES = 4


class AvoidableMiss(NamedTuple):
    """A prompt's early difference from a similar one, which made the rest of it miss the cache."""

    divergence: Divergence
    #: The share of the request's new tokens that it would have found cached.
    share: float


class _Remembered(NamedTuple):
    prompt: Prompt
    hashes: list[int]


class AvoidableMissFinder:
    """Keeps recent prompts, up to `MAX_CHARS`, and compares each with its nearest by MinHash."""

    def __init__(self, max_prompts: int = 2000) -> None:
        self._max_prompts = max_prompts
        self._kept: OrderedDict[int, _Remembered] = OrderedDict()
        self._last_with: dict[int, int] = {}
        self._chars = self._count = 0

    def examine(
        self, prompt: Prompt, partition: int, seen: int, encoder: Encoder
    ) -> AvoidableMiss | None:
        """`seen` is how many of its tokens had been seen before, in any request."""
        # The end of a prompt is sampled apart, or a long shared start would supply every hash.
        runs = shingles(prompt.text)
        halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        hashes = [
            a ^ partition for h in halves for a in heapq.nsmallest(_HASHES_PER_PROMPT // 2, set(h))
        ]
        votes = Counter(filter(None, map(self._last_with.get, hashes)))
        similar = [self._kept[number].prompt for number, _ in votes.most_common(_CANDIDATES)]
        self._keep(_Remembered(prompt, hashes))
        if not similar:
            return None
        closest = max(similar, key=lambda other: common_length(other.text, prompt.text))
        if not (found := diverge(closest, prompt, encoder, seen)):
            return None
        new = len(encoder.encode(prompt.text)) // TOKEN_BYTES - seen
        is_alike = found.lost >= max(MIN_NEW_TOKENS // 2, new // 3)
        return AvoidableMiss(found, min(found.lost / max(new, 1), 1)) if is_alike else None

    def _keep(self, kept: _Remembered) -> None:
        self._count += 1
        self._kept[self._count] = kept
        self._last_with |= dict.fromkeys(kept.hashes, self._count)
        self._chars += _size(kept.prompt)
        while self._chars > MAX_CHARS or len(self._kept) > self._max_prompts:
            number, (prompt, hashes) = self._kept.popitem(last=False)
            self._chars -= _size(prompt)
            for value in hashes:
                if self._last_with.get(value) == number:
                    del self._last_with[value]


def _size(prompt: Prompt) -> int:
    return len(prompt.text) + sum(map(len, prompt.tools)) + 200 * len(prompt.messages)
