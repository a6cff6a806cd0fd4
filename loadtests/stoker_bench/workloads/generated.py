"""Workloads that need no data. Each yields sessions for ever; a session is a list of turns."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, count
from typing import Any, NamedTuple

from stoker_bench.workloads.base import Size, Span, Step, Words, Workload, interleave

Turn = tuple[str, Sequence[Span]]
Sessions = Iterator[list[list[Step]]]


class Writer:
    """Makes the prompts of a generated workload from a seed."""

    def __init__(self, words: Words, size: Size) -> None:
        self.size = size
        self.chance = random.Random(size.seed)
        self._words = words
        self._next = size.seed * 1_000_003

    def span(self, least: int, most: int) -> Span:
        span = Span(self._next, self.chance.randint(least, most), unique=True)
        self._next += span.tokens
        return span

    def popular(self, spans: list[Span], skew: float) -> Callable[[], Span]:
        """Draws by Zipf's law."""
        weights = list(accumulate(1 / rank**skew for rank in range(1, len(spans) + 1)))
        return lambda: self.chance.choices(spans, cum_weights=weights)[0]

    def step(self, turns: Sequence[Turn], answer: int, tools: Span | None = None) -> Step:
        return partial(self._prompt, tuple(turns), tools), answer

    def question(self, system: Span, tools: Span | None = None) -> list[list[Step]]:
        turns = [("system", [system]), ("user", [self.span(200, 800)])]
        return [[self.step(turns, self.chance.randint(40, 160), tools)]]

    def _prompt(self, turns: Sequence[Turn], tools: Span | None) -> dict[str, Any]:
        text = self._words.text
        prompt: dict[str, Any] = {"messages": [{"role": r, "content": text(*s)} for r, s in turns]}
        if tools:
            each = tools.tokens // 8
            parts = (text(Span(tools.start + at * each, each, unique=True)) for at in range(8))
            # sglang-router refuses a tool without parameters.
            functions = ({"name": p.split()[0], "description": p, "parameters": {}} for p in parts)
            prompt["tools"] = [{"type": "function", "function": each} for each in functions]
        return prompt


def _tenants(write: Writer) -> Sessions:
    tenant = write.popular([write.span(3000, 9000) for _ in range(write.size.scaled(150))], 0.6)
    while True:
        yield write.question(tenant())


def _agents(write: Writer) -> Sessions:
    system = write.span(300, 300)
    tools = write.popular([write.span(5000, 9000) for _ in range(write.size.scaled(80))], 0.3)
    while True:
        yield write.question(system, tools())


def _chats(write: Writer) -> Sessions:
    system = write.span(3000, 3000)
    while True:
        turns: list[Turn] = [("system", [system])]
        steps = []
        for _ in range(write.chance.randint(3, 10)):
            answer = write.span(100, 400)
            turns.append(("user", [write.span(30, 400)]))
            steps.append([write.step(turns, answer.tokens)])
            turns.append(("assistant", [answer]))
        yield steps


def _unique(write: Writer) -> Sessions:
    while True:
        yield write.question(write.span(500, 6000))


def _few_shot(write: Writer) -> Sessions:
    def examples() -> list[Turn]:
        pairs = (
            [("user", [write.span(100, 300)]), ("assistant", [write.span(4, 8)])] for _ in range(24)
        )
        return [("system", [write.span(80, 80)]), *(turn for pair in pairs for turn in pair)]

    tasks = {write.span(1, 1): examples() for _ in range(write.size.scaled(24))}
    task = write.popular(list(tasks), 1.0)
    while True:
        yield [[write.step([*tasks[task()], ("user", [write.span(100, 300)])], 6)]]


def _forks(write: Writer) -> Sessions:
    system = write.span(500, 500)
    while True:
        turns: list[Turn] = [("system", [system]), ("user", [write.span(2000, 5000)])]
        levels = [[write.step(turns, 100)]]
        for _ in range(3):
            turns.append(("assistant", [write.span(100, 100)]))
            branches: list[Turn] = [("user", [write.span(50, 200)]) for _ in range(4)]
            levels.append([write.step([*turns, branch], 100) for branch in branches])
            turns.append(write.chance.choice(branches))
        yield levels


def _retrieval(write: Writer) -> Sessions:
    system = write.span(300, 300)
    documents = [write.span(1000, 2000) for _ in range(write.size.scaled(300))]
    best = write.popular(documents, 0.9)
    related = {document: write.chance.choices(documents, k=3) for document in documents}
    while True:
        first = best()
        content = [first, *write.chance.sample(related[first], 2), write.span(20, 80)]
        yield [
            [write.step([("system", [system]), ("user", content)], write.chance.randint(80, 240))]
        ]


def _moving(write: Writer) -> Sessions:
    others = write.popular([write.span(3000, 6000) for _ in range(write.size.scaled(60))], 0.6)
    hot = [write.span(6000, 6000) for _ in range(3)]
    for sent in count():
        now_hot = hot[sent * len(hot) // write.size.requests % len(hot)]
        yield write.question(now_hot if write.chance.random() < 0.6 else others())


class Recipe(NamedTuple):
    """How to generate one workload."""

    about: str
    sessions: Callable[[Writer], Sessions]
    #: Sessions under way at once, on eight replicas.
    at_once: int = 1


GENERATED = {
    "tenants": Recipe("150 tenants with long system prompts", _tenants),
    "agents": Recipe("80 agents that differ only in their tools", _agents),
    "chats": Recipe("one hot system prompt, and growing chats", _chats, 240),
    "unique": Recipe("no reuse at all", _unique),
    "few-shot": Recipe("24 tasks, each with 24 examples as messages", _few_shot),
    "forks": Recipe("trees of thought: three levels of four forks", _forks, 80),
    "retrieval": Recipe("three of 300 documents, then a question", _retrieval),
    "moving": Recipe("60% of the traffic on a prefix that changes twice", _moving),
}


def generate(name: str, words: Words, size: Size) -> Workload:
    recipe = GENERATED[name]
    sessions = recipe.sessions(Writer(words, size))
    requests = interleave(sessions, size.scaled(recipe.at_once), size, name == "agents")
    return Workload(name, requests, cache_tokens=160_000)
