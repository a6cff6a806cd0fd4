"""What a router itself costs: CPU for each request, added latency and memory."""

import asyncio
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from time import perf_counter

import orjson
import uvloop

from stoker.errors import StokerError
from stoker.prompts.loading import find_tokenizer
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import MODEL
from stoker_bench.replay import client_session
from stoker_bench.routers import CONTENDERS, RunningRouter, start_routers
from stoker_bench.scenario import load_words
from stoker_bench.workloads.base import Span, Words
from stoker_sim.scheduler import Hardware
from stoker_sim.server import ReplicaConfig

_AT_ONCE = 16
_SYSTEM_PROMPTS = 8
# As fast as can be, except that a millisecond between events keeps them in separate packets.
_HARDWARE = Hardware(prefill_rate=1e9, step_base=0.001, step_per_request=0)


@dataclass(frozen=True, slots=True)
class Case:
    """A size of prompt and of stream, and how many requests of it make a round."""

    name: str
    prompt_tokens: int
    events: int
    requests: int


CASES = (
    Case("1k tokens", 1000, 0, 3000),
    Case("8k tokens", 8000, 0, 2000),
    Case("1k tokens + 200 events", 1000, 200, 240),
)


@dataclass(frozen=True, slots=True)
class Cost:
    """What one router spent on one case."""

    router: str
    case: str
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
    config = ReplicaConfig(MODEL, str(find_tokenizer(tokenizer)), hardware=_HARDWARE)
    words = load_words(tokenizer)
    costs = []
    with ExitStack() as stack:
        workers = stack.enter_context(simulated_fleet([config] * 4))
        routers: dict[str, RunningRouter] = {}
        for family in families:
            contender = next(each for each in CONTENDERS if each.family == family)
            (routers[family],) = stack.enter_context(start_routers(contender, workers))
        for case in CASES:
            bodies = _bodies(words, case)
            requests = max(int(case.requests * scale), _AT_ONCE)
            cpu: dict[str, list[float]] = {family: [] for family in families}
            for router in routers.values():
                _send(router.url, bodies, requests // 4, _AT_ONCE)
            for _ in range(rounds):
                for family, router in routers.items():
                    before = router.process.cpu_seconds()
                    _send(router.url, bodies, requests, _AT_ONCE)
                    cpu[family].append((router.process.cpu_seconds() - before) / requests * 1e6)
                    on_step()
            singles = max(requests // 16, 3)
            direct = statistics.median(_send(workers[0], bodies, singles, 1))
            for family, router in routers.items():
                added = statistics.median(_send(router.url, bodies, singles, 1)) - direct
                costs.append(
                    Cost(family, case.name, cpu[family], added * 1e6, router.process.rss_mib())
                )
    return costs


def _bodies(words: Words, case: Case) -> Iterator[bytes]:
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


def _send(url: str, bodies: Iterator[bytes], requests: int, at_once: int) -> list[float]:
    """The seconds to each answer's first byte."""
    batch = islice(bodies, requests)
    times = []

    async def client() -> None:
        async with client_session() as session:
            for body in batch:
                began = perf_counter()
                async with session.post(f"{url}/v1/chat/completions", data=body) as answer:
                    first = await answer.content.readany()
                    times.append(perf_counter() - began)
                    if b'"finish_reason":"length"' not in first + await answer.read():
                        raise StokerError(f"{url} answered {answer.status}: {first[:200]!r}")

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(at_once)))

    uvloop.run(clients())
    return times
