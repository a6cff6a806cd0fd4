"""Find requests that are nearly the same as earlier ones, but part from them early."""

import heapq
from collections import Counter, OrderedDict
from typing import NamedTuple

from stoker.misses.divergence import Divergence, Prompt, common_length, diverge, shingles
from stoker.prompts.blocks import TOKEN_BYTES
from stoker.prompts.encoder import Encoder

#: A request with fewer new tokens is not worth a look.
FEWEST_NEW_TOKENS = 128
MAX_CHARS = 8 * 2**20
_ANCHORS = 24
_CANDIDATES = 4


class Broken(NamedTuple):
    divergence: Divergence
    #: The share of the request's new tokens that it would have found cached.
    share: float


class _Kept(NamedTuple):
    prompt: Prompt
    anchors: list[int]


class Detector:
    """It keeps recent prompts in memory, up to `MAX_CHARS`, and finds the likest by MinHash."""

    def __init__(self, most_kept: int = 2000) -> None:
        self._most_kept = most_kept
        self._kept: OrderedDict[int, _Kept] = OrderedDict()
        self._last_with: dict[int, int] = {}
        self._chars = self._count = 0

    def look_at(self, prompt: Prompt, partition: int, seen: int, encoder: Encoder) -> Broken | None:
        """`seen` is how many of its tokens had been seen before, in any request."""
        # The end of a prompt is sampled apart, or a long shared start would choose every anchor.
        runs = shingles(prompt.text)
        halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        anchors = [a ^ partition for h in halves for a in heapq.nsmallest(_ANCHORS // 2, set(h))]
        votes = Counter(filter(None, map(self._last_with.get, anchors)))
        likest = [self._kept[number].prompt for number, _ in votes.most_common(_CANDIDATES)]
        self._keep(_Kept(prompt, anchors))
        if not likest:
            return None
        closest = max(likest, key=lambda other: common_length(other.text, prompt.text))
        if not (found := diverge(closest, prompt, encoder, seen)):
            return None
        new = len(encoder.encode(prompt.text)) // TOKEN_BYTES - seen
        is_alike = found.lost >= max(FEWEST_NEW_TOKENS // 2, new // 3)
        return Broken(found, min(found.lost / max(new, 1), 1)) if is_alike else None

    def _keep(self, kept: _Kept) -> None:
        self._count += 1
        self._kept[self._count] = kept
        self._last_with |= dict.fromkeys(kept.anchors, self._count)
        self._chars += _size(kept.prompt)
        while self._chars > MAX_CHARS or len(self._kept) > self._most_kept:
            number, (prompt, anchors) = self._kept.popitem(last=False)
            self._chars -= _size(prompt)
            for anchor in anchors:
                if self._last_with.get(anchor) == number:
                    del self._last_with[anchor]


def _size(prompt: Prompt) -> int:
    return len(prompt.text) + sum(map(len, prompt.tools)) + 200 * len(prompt.messages)


class Breaker(NamedTuple):
    example: Divergence
    requests: int
    tokens: float


def ranked(found: list[tuple[Divergence, float]]) -> list[Breaker]:
    """Group divergences, each with the tokens that it stands for. The costliest comes first."""
    groups: dict[tuple[str, str], Breaker] = {}
    for divergence, tokens in found:
        name = divergence.cause, divergence.where
        _, requests, before = groups.get(name, (None, 0, 0.0))
        groups[name] = Breaker(divergence, requests + 1, before + tokens)
    return sorted(groups.values(), key=lambda breaker: -breaker.tokens)
