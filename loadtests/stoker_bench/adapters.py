"""Many adapters with skewed traffic on few slots: placed by Stoker's plan, or at random.

Both fill every slot and run behind the same router, which sends a request only where its adapter
is loaded. The plan is told nothing of the traffic beforehand, and its moves stall the replicas.
"""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import orjson
import uvloop

from stoker.adapters.records import Adapter
from stoker.adapters.store import AdapterStore
from stoker.engine.client import EngineClient
from stoker.prompts.loading import find_tokenizer
from stoker.runtime.redis import connect, disconnect
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import MODEL
from stoker_bench.processes import STOKER, Process, fetch
from stoker_bench.redis_server import RedisServer
from stoker_bench.replay import client_session, send
from stoker_bench.results import Outcome, Percentiles
from stoker_bench.routers import Contender, start_routers
from stoker_bench.scenario import load_words
from stoker_bench.tables import Table
from stoker_bench.workloads.base import Request, Span
from stoker_sim.adapters import LOAD_SECONDS
from stoker_sim.hardware import Hardware, attention_pairs
from stoker_sim.server import ReplicaConfig

PLACEMENTS = ("stoker", "random")
_SYSTEM_TOKENS, _USER_TOKENS, _ANSWER_TOKENS = 500, 1500, 32
#: The share of a run that is left out of the times. Its failures count.
WARM_UP = 1 / 3
_PATIENCE_SECONDS = 120
_WHOLE_ANSWER = 2**20


@dataclass(frozen=True, slots=True)
class Setting:
    """The fleet and its traffic. Adapter number n gets a share of 1 / n ** skew."""

    adapters: int
    replicas: int
    slots: int
    skew: float
    load: float
    seconds: float
    hardware: Hardware
    tokenizer: str

    @property
    def names(self) -> list[str]:
        return [f"adapter-{number}" for number in range(self.adapters)]

    @property
    def rate(self) -> float:
        """Requests a second: `load` is the share of the fleet's time that their prefill takes."""
        pairs = attention_pairs(_USER_TOKENS, _SYSTEM_TOKENS)
        return self.load * self.replicas / self.hardware.prefill_seconds(_USER_TOKENS, pairs)


class Run(NamedTuple):
    """What one placement made of one seed's traffic."""

    placement: str
    seed: int
    outcomes: list[Outcome]
    copies_of_busiest: int

    @property
    def first_token(self) -> Percentiles:
        counted = self.outcomes[int(WARM_UP * len(self.outcomes)) :]
        return Percentiles.of([outcome.first_token for outcome in counted])

    @property
    def failures(self) -> int:
        return sum(outcome.failed for outcome in self.outcomes)


def measure_adapters(setting: Setting, seeds: int, on_step: Callable[[], object]) -> list[Run]:
    runs = []
    for seed in range(seeds):
        for placement in PLACEMENTS:
            runs.append(_run(setting, placement, seed))
            on_step()
    return runs


def adapters_table(setting: Setting, runs: Sequence[Run]) -> Table:
    rows = [
        [
            *(run.placement, f"{run.seed}", f"{run.failures} of {len(run.outcomes)}"),
            *(f"{1000 * each:.0f}" for each in (times.p50, times.p90, times.p99)),
            f"{run.copies_of_busiest}",
        ]
        for run in runs
        for times in [run.first_token]
    ]
    columns = "placement, seed, failed, first token p50 ms, p90 ms, p99 ms, copies of the busiest"
    title = (
        f"{setting.adapters} adapters on {setting.replicas} simulated replicas of {setting.slots} "
        f"slots, at {setting.rate:.0f} requests a second"
    )
    return Table(title, columns.split(", "), rows)


def random_placement(setting: Setting, chance: random.Random) -> list[list[str]]:
    """Every adapter once, and then any adapter in each slot that is left."""
    names = chance.sample(setting.names, setting.adapters)
    held = [names[number :: setting.replicas] for number in range(setting.replicas)]
    for own in held:
        others = [name for name in names if name not in own]
        own.extend(chance.sample(others, min(setting.slots - len(own), len(others))))
    return held


def _run(setting: Setting, placement: str, seed: int) -> Run:
    chance = random.Random(seed)
    by_traffic = chance.sample(setting.names, setting.adapters)  # a name says nothing of its share
    requests = list(_requests(setting, by_traffic, chance))
    config = ReplicaConfig(
        MODEL,
        str(find_tokenizer(setting.tokenizer)),
        hardware=setting.hardware,
        stream_interval=_WHOLE_ANSWER,
        adapter_slots=setting.slots,
        adapter_load_seconds=LOAD_SECONDS,
    )
    with ExitStack() as stack:
        workers = stack.enter_context(simulated_fleet([config] * setting.replicas))
        redis_url = stack.enter_context(RedisServer()).url
        if placement == "random":
            uvloop.run(_load_by_hand(workers, random_placement(setting, chance)))
        else:
            uvloop.run(_declare(redis_url, setting.names))
            command = *STOKER, "warm", "--watch", "--redis-url", redis_url, "--worker-urls"
            keeper = stack.enter_context(Process("stoker warm", [*command, *workers]))
            keeper.wait_until(lambda: keeper.output().count("warmed in") >= len(workers))
        contender = Contender("stoker", flags=f"--redis-url {redis_url}")
        (router,) = stack.enter_context(start_routers(contender, workers))
        outcomes = uvloop.run(_drive(router.url, requests))
        lists = (orjson.loads(fetch(f"{url}/v1/models") or b"")["data"] for url in workers)
        copies = sum(card["id"] == by_traffic[0] for cards in lists for card in cards)
    return Run(placement, seed, outcomes, copies)


def _requests(
    setting: Setting, by_traffic: Sequence[str], chance: random.Random
) -> Iterator[tuple[str, Request]]:
    """Each adapter has a system prompt of its own, and each request a new question."""
    words = load_words(setting.tokenizer)
    weights = [1 / rank**setting.skew for rank in range(1, setting.adapters + 1)]

    def prompt(adapter: int, start: int) -> dict[str, Any]:
        system = words.text(Span(adapter * _SYSTEM_TOKENS, _SYSTEM_TOKENS, unique=True))
        turns = ("system", system), ("user", words.text(Span(start, _USER_TOKENS, unique=True)))
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    at = 0.0
    while at < setting.seconds:
        (adapter,) = chance.choices(range(setting.adapters), weights)
        build = partial(prompt, adapter, chance.randrange(10**9))
        yield by_traffic[adapter], Request(at, build, _ANSWER_TOKENS)
        at += chance.expovariate(setting.rate)


async def _declare(redis_url: str, names: Sequence[str]) -> None:
    redis = connect(redis_url)
    for name in names:
        await AdapterStore(redis).declare(Adapter(name, MODEL, f"/{name}"))
    await disconnect(redis)


async def _load_by_hand(workers: Sequence[str], held: Sequence[Sequence[str]]) -> None:
    async def load(url: str, names: Sequence[str]) -> None:
        client = EngineClient(url, None)
        for name in names:
            await client.load_adapter(name, f"/{name}")
        client.disconnect()

    await asyncio.gather(*map(load, workers, held))


async def _drive(url: str, requests: Sequence[tuple[str, Request]]) -> list[Outcome]:
    began, sending = monotonic(), []
    async with client_session() as session, asyncio.TaskGroup() as group:
        for adapter, request in requests:
            body = orjson.dumps(request.body(f"{MODEL}:{adapter}"))
            await asyncio.sleep(began + request.at - monotonic())
            due = min(began + request.at, monotonic())
            sending.append(
                group.create_task(send(session, url, request, body, due, _PATIENCE_SECONDS))
            )
    return [task.result() for task in sending]
