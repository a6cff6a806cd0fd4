"""One client floods two replicas at three times their capacity. Does a quiet one notice?"""

import asyncio
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import orjson
import uvloop

from stoker.prompts.loading import find_tokenizer
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import MODEL
from stoker_bench.processes import fetch
from stoker_bench.replay import client_session, send
from stoker_bench.results import Outcome, Percentiles
from stoker_bench.routers import Contender, start_routers
from stoker_bench.scenario import load_words
from stoker_bench.tables import Table
from stoker_bench.workloads.base import Request, Span, Words
from stoker_sim.scheduler import Hardware
from stoker_sim.server import ReplicaConfig

_REPLICAS, _OVERLOAD, _QUIET_SHARE = 2, 3, 0.08
#: A quiet request fails when its first token takes longer.
_PATIENCE_SECONDS = 10
#: The share of a run in which the flood builds up, before anything is counted.
_BUILD_UP = 0.4
_WHOLE_ANSWER = 2**20


@dataclass(frozen=True, slots=True)
class Case:
    """Both clients send requests of this form, each with a system prompt of its own."""

    system_tokens: int
    user_tokens: int
    answer_tokens: int
    hardware: Hardware = Hardware()  # noqa: RUF009

    @property
    def capacity(self) -> float:
        """Requests a second."""
        hardware, own = self.hardware, self.user_tokens + self.answer_tokens
        batch = min(hardware.max_running, hardware.cache_tokens / own)
        step = hardware.step_per_request + hardware.step_base / batch
        return _REPLICAS / (self.user_tokens / hardware.prefill_rate + self.answer_tokens * step)


#: By what runs out first.
CASES = {
    "prefill": Case(200, 1000, 32),
    "memory": Case(200, 1000, 200, Hardware(cache_tokens=100_000)),
    "slots": Case(1000, 500, 100, Hardware(max_running=64)),
}
CONTENDERS = {
    "stoker": Contender("stoker"),
    "no-queue": Contender("stoker", flags="--disable-queue"),
    "smg": Contender("smg"),
    "sglang-router": Contender("sglang-router"),
}


class _Run(NamedTuple):
    quiet: list[Outcome]
    #: Prompt and answer tokens that the replicas computed in a second.
    throughput: float


def steps_in(cases: Sequence[str], contenders: Sequence[str]) -> int:
    return len(cases) * len(contenders) * 3


def measure_fairness(
    cases: Sequence[str],
    contenders: Sequence[str],
    tokenizer: str,
    seconds: float,
    on_step: Callable[[], object],
) -> Table:
    rows = []
    for name in cases:
        for contender in contenders:
            run = partial(_run, CASES[name], CONTENDERS[contender], tokenizer, seconds, on_step)
            alone, flood, both = run(["quiet"]), run(["flood"]), run(["quiet", "flood"])
            before, during = (
                Percentiles.of([outcome.first_token for outcome in each.quiet]).p90
                for each in (alone, both)
            )
            rows.append([
                f"{name}: {contender}",
                f"{sum(outcome.failed for outcome in both.quiet)} of {len(both.quiet)}",
                *(f"{before * 1000:.0f}", f"{during * 1000:.0f}", f"{during / before:.1f}"),
                *(f"{flood.throughput:.0f}", f"{100 * both.throughput / flood.throughput:.1f}"),
            ])  # fmt: skip
    columns = "quiet failed, p90 ms alone, p90 ms flooded, x alone, flood alone tokens/s, both %"
    title = f"A quiet client beside a flood at {_OVERLOAD}x capacity, on simulated replicas"
    return Table(title, ["bound by", *columns.split(", ")], rows)


def _run(
    case: Case,
    contender: Contender,
    tokenizer: str,
    seconds: float,
    on_step: Callable[[], object],
    clients: Sequence[str],
) -> _Run:
    words = load_words(tokenizer)
    requests = sorted(
        (request for client in clients for request in _requests(case, words, client, seconds)),
        key=lambda request: request.at,
    )
    config = ReplicaConfig(MODEL, str(find_tokenizer(tokenizer)), stream_interval=_WHOLE_ANSWER)
    with (
        simulated_fleet([replace(config, hardware=case.hardware)] * _REPLICAS) as workers,
        start_routers(contender, workers) as (router,),
    ):
        gc.freeze()
        result = uvloop.run(_drive(router.url, workers, requests, seconds))
        gc.unfreeze()
    on_step()
    return result


def _requests(case: Case, words: Words, client: str, seconds: float) -> Iterator[Request]:
    chance = random.Random(client)
    rate = case.capacity * (_QUIET_SHARE if client == "quiet" else _OVERLOAD)
    system = words.text(Span(chance.randrange(10**9), case.system_tokens, unique=True))

    def prompt(start: int) -> dict[str, Any]:
        user = words.text(Span(start, case.user_tokens, unique=True))
        turns = ("system", system), ("user", user)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    at = 0.0
    while (at := at + chance.expovariate(rate)) < seconds:
        answer = round(case.answer_tokens * chance.uniform(0.5, 1.5))
        yield Request(at, partial(prompt, chance.randrange(10**9)), answer, tenant=client)


async def _drive(url: str, workers: list[str], requests: list[Request], seconds: float) -> _Run:
    began, counted_from = monotonic(), _BUILD_UP * seconds
    if not any(request.tenant == "flood" for request in requests):
        began -= counted_from - 1  # there is nothing to build up
    quiet: list[asyncio.Task[Outcome]] = []
    others: list[asyncio.Task[Outcome]] = []

    async def throughput() -> float:
        readings = []
        for at in (counted_from, seconds):
            await asyncio.sleep(began + at - monotonic())
            readings.append((await asyncio.to_thread(_computed_tokens, workers), monotonic()))
        (first, start), (last, end) = readings
        return (last - first) / (end - start)

    async with client_session() as session:
        measuring = asyncio.create_task(throughput())
        for request in requests:
            if (due := began + request.at) < monotonic() - 0.5 and request.at < counted_from:
                continue
            body = orjson.dumps(request.body(MODEL))
            await asyncio.sleep(due - monotonic())
            is_quiet = request.tenant == "quiet"
            patience = _PATIENCE_SECONDS if is_quiet else 10 * seconds
            task = asyncio.create_task(
                send(session, url, request, body, min(due, monotonic()), patience)
            )
            (quiet if is_quiet and request.at >= counted_from else others).append(task)
        tokens = await measuring
        outcomes = await asyncio.gather(*quiet)
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
    return _Run(outcomes, tokens)


def _computed_tokens(workers: list[str]) -> float:
    loads = (orjson.loads(fetch(f"{url}/v1/loads") or b"")["loads"][0] for url in workers)
    return float(sum(a["total_prefill_uncached_tokens"] + a["decode_moments"][1] for a in loads))
