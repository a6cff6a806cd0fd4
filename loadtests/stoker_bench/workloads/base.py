"""What a workload is, and the filler text that it is made of."""

import random
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers import CompiledTokenizer

from stoker.errors import StokerError
from stoker.wire.apis import CHAT, Api, Shape

_POOL_WORDS = 400_009  # a prime, so that spans of round lengths do not line up when it wraps


class Span(NamedTuple):
    """Filler text, kept as a position so that a long workload takes little memory."""

    start: int
    tokens: int
    #: Opens with words that no other span has.
    unique: bool = False


class Words:
    """Random words that are each one token."""

    def __init__(self, tokenizer: CompiledTokenizer) -> None:
        vocabulary = sorted(tokenizer.get_vocab())
        self._words = [f" {t[1:]}" for t in vocabulary if re.fullmatch("[Ġ▁][a-z]{2,6}", t)]
        if len(self._words) < 100:
            raise StokerError("this tokenizer has too few whole words to make filler text")
        pool = random.Random(0).choices(self._words, k=_POOL_WORDS)
        self._pool = "".join(pool)
        self._offsets = array("I", accumulate(map(len, pool), initial=0))

    def text(self, *spans: Span) -> str:
        parts = []
        for start, tokens, unique in spans:
            if unique:
                base = len(self._words)
                parts += [self._words[start * 7919 // base**at % base] for at in range(3)]
                tokens -= 3
            while tokens > 0:
                start %= _POOL_WORDS
                end = min(start + tokens, _POOL_WORDS)
                parts.append(self._pool[self._offsets[start] : self._offsets[end]])
                tokens, start = tokens - (end - start), end
        return "".join(parts)[1:]


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a workload, with its time and the length of its answer."""

    #: Only the ratios matter: a run scales them to its own rate.
    at: float
    #: Builds the fields that make up the prompt.
    prompt: Callable[[], dict[str, Any]]
    answer: int
    api: Api = CHAT
    has_tools: bool = False
    salt: str = ""
    #: Sent as the bearer token, which makes it a tenant.
    tenant: str = ""

    def body(self, model: str) -> dict[str, Any]:
        body = self.prompt() | {"model": model, "stream": True}
        if self.api.shape is Shape.GENERATE:
            return body | {"sampling_params": {"max_new_tokens": self.answer, "ignore_eos": True}}
        if self.api.shape is Shape.RESPONSES:
            return body | {"max_output_tokens": self.answer}
        if self.api.shape is not Shape.MESSAGES:
            body.pop("max_completion_tokens", None)
            body |= {"stream_options": {"include_usage": True}, "ignore_eos": True}
        return body | {"max_tokens": self.answer}


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests in the order of their arrival."""

    name: str
    requests: list[Request]
    #: Each replica's cache, unless the user says otherwise.
    cache_tokens: int


@dataclass(frozen=True, slots=True)
class Size:
    """How many requests to make, for how many replicas, from which seed."""

    requests: int
    replicas: int
    seed: int = 0

    def scaled(self, count_for_eight: int) -> int:
        """Populations grow with the fleet, so that each replica's share stays the same."""
        return max(1, count_for_eight * self.replicas // 8)


Step = tuple[Callable[[], dict[str, Any]], int]


def interleave(
    sessions: Iterator[Iterable[list[Step]]], at_once: int, size: Size, has_tools: bool = False
) -> list[Request]:
    """Poisson arrivals from sessions that take turns. The steps of one turn arrive together."""
    chance = random.Random(size.seed)
    waiting: list[Iterator[list[Step]] | None] = [None] * at_once
    requests: list[Request] = []
    now = 0.0
    while waiting and len(requests) < size.requests:
        # A session that has just spoken waits for half the others, as if for its answer.
        session = waiting.pop(chance.randrange((len(waiting) + 1) // 2))
        if not (steps := session and next(session, None)):
            if (new := next(sessions, None)) is None:
                continue
            session = iter(new)
            steps = next(session, None) or []
        waiting.append(session)
        now += chance.expovariate(1)
        requests += [Request(now, prompt, answer, has_tools=has_tools) for prompt, answer in steps]
    return requests[: size.requests]
