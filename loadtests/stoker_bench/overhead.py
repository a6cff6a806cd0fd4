"""What a router itself costs: CPU for each request, added latency and memory."""

import asyncio
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count, groupby, islice
from time import perf_counter

import aiohttp
import orjson
import uvloop

from stoker.errors import StokerError
from stoker.prompts.loading import find_tokenizer
from stoker.runtime.service import raise_file_limit
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import MODEL
from stoker_bench.replay import client_session
from stoker_bench.routers import CONTENDERS, RunningRouter, start_routers
from stoker_bench.scenario import load_words
from stoker_bench.workloads.base import Span, Words
from stoker_sim.scheduler import Hardware
from stoker_sim.server import ReplicaConfig

_SYSTEM_PROMPTS = 8
#: Each agent adds this many turns of this many tokens to its history, and then starts from it anew.
_TURNS, _TURN_TOKENS = 10, 1000
# As fast as can be, except that a millisecond between events keeps them in separate packets.
_HARDWARE = Hardware(prefill_rate=1e9, step_base=0.001, step_per_request=0)
_AT_50_EVENTS = replace(_HARDWARE, cache_tokens=10**7, step_base=0.02, max_running=4096)


@dataclass(frozen=True, slots=True)
class Case:
    """A size of prompt and of stream, and how many requests of it make a round."""

    name: str
    prompt_tokens: int
    events: int
    requests: int
    at_once: int = 16
    #: Whether each request is the next turn of one of `at_once` agents.
    is_agent: bool = False
    hardware: Hardware = _HARDWARE


CASES = (
    Case("1k tokens", 1000, 0, 3000),
    Case("8k tokens", 8000, 0, 2000),
    Case("1k tokens + 200 events", 1000, 200, 240),
    Case("100k-token turn, 1k new", 100_000, 0, 160, at_once=4, is_agent=True),
    Case("2,000 streams", 100, 150, 2000, at_once=2000, hardware=_AT_50_EVENTS),
)


@dataclass(frozen=True, slots=True)
class Cost:
    """What one router spent on one case."""

    router: str
    case: str
    events: int
    #: Microseconds for each request, in each round.
    cpu: list[float]
    #: The median of single requests, less the median straight to a replica.
    added_latency_us: float
    rss_mib: float


def measure(
    families: Sequence[str],
    tokenizer: str,
    rounds: int,
    scale: float,
    on_step: Callable[[], object],
) -> list[Cost]:
    """All routers are up at once, and take turns in each round, so drift affects them alike."""
    raise_file_limit()
    words = load_words(tokenizer)
    costs: list[Cost] = []
    for hardware, cases in groupby(CASES, key=lambda case: case.hardware):
        config = ReplicaConfig(MODEL, str(find_tokenizer(tokenizer)), hardware=hardware)
        with ExitStack() as stack:
            workers = stack.enter_context(simulated_fleet([config] * 4))
            routers: dict[str, RunningRouter] = {}
            for family in families:
                contender = next(each for each in CONTENDERS if each.family == family)
                (routers[family],) = stack.enter_context(start_routers(contender, workers))
            for case in cases:
                scaled = replace(case, requests=max(int(case.requests * scale), 16))
                costs += _measure_case(scaled, words, routers, workers[0], rounds, on_step)
    return costs


def _measure_case(
    case: Case,
    words: Words,
    routers: dict[str, RunningRouter],
    worker: str,
    rounds: int,
    on_step: Callable[[], object],
) -> Iterator[Cost]:
    bodies = _agents_turns(words, case) if case.is_agent else prompts_of(words, case)
    cpu: dict[str, list[float]] = {family: [] for family in routers}
    for router in routers.values():
        send(router.url, bodies, case.requests // 4, case.at_once)
    for _ in range(rounds):
        for family, router in routers.items():
            before = router.process.cpu_seconds()
            send(router.url, bodies, case.requests, case.at_once)
            cpu[family].append((router.process.cpu_seconds() - before) / case.requests * 1e6)
            on_step()
    singles = max(case.requests // max(case.at_once, 16), 2)
    direct = statistics.median(send(worker, bodies, singles, 1))
    for family, router in routers.items():
        added = statistics.median(send(router.url, bodies, singles, 1)) - direct
        rss = router.process.rss_mib()
        yield Cost(family, case.name, case.events, cpu[family], added * 1e6, rss)


def _agents_turns(words: Words, case: Case) -> Iterator[bytes]:
    """Histories of tool results and answers, which grow to either side of `prompt_tokens`."""
    starts = count(0, _TURN_TOKENS)

    def turn() -> list[dict[str, str]]:
        start, answer = next(starts), _TURN_TOKENS // 10
        return [
            {"role": "assistant", "content": words.text(Span(start, answer, unique=True))},
            {"role": "user", "content": words.text(Span(start + answer, _TURN_TOKENS - answer))},
        ]

    earlier = range(case.prompt_tokens // _TURN_TOKENS - _TURNS // 2)
    pasts = [[message for _ in earlier for message in turn()][1:] for _ in range(case.at_once)]
    while True:
        histories = [list(past) for past in pasts]
        for _ in range(_TURNS):
            for history in histories:
                history += turn()
                yield orjson.dumps({"model": MODEL, "messages": history, "max_tokens": 1})


def prompts_of(words: Words, case: Case) -> Iterator[bytes]:
    """80% of each prompt is one of a few system prompts, and the rest is never repeated."""
    shared, own = case.prompt_tokens * 4 // 5, case.prompt_tokens // 5
    systems = [words.text(Span(n * shared, shared, unique=True)) for n in range(_SYSTEM_PROMPTS)]
    for number in count(case.events * 1000):
        messages = [
            {"role": "system", "content": systems[number % _SYSTEM_PROMPTS]},
            {"role": "user", "content": words.text(Span(number * own, own, unique=True))},
        ]
        options = {"max_tokens": case.events or 1, "stream": bool(case.events)}
        yield orjson.dumps({"model": MODEL, "messages": messages, **options})


def send(url: str, bodies: Iterator[bytes], requests: int, at_once: int) -> list[float]:
    """The seconds to each answer's first byte."""
    batch = islice(bodies, requests)
    times = []

    async def client(session: aiohttp.ClientSession) -> None:
        for body in batch:
            began = perf_counter()
            async with session.post(f"{url}/v1/chat/completions", data=body) as answer:
                first = await answer.content.readany()
                times.append(perf_counter() - began)
                if b'"finish_reason":"length"' not in first + await answer.read():
                    raise StokerError(f"{url} answered {answer.status}: {first[:200]!r}")

    async def clients() -> None:
        async with client_session() as session:
            await asyncio.gather(*(client(session) for _ in range(at_once)))

    uvloop.run(clients())
    return times
