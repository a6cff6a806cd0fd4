"""Replace every replica in turn under load, with warming and without."""

import asyncio
import gc
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import monotonic

import uvloop

from stoker.errors import StokerError
from stoker.prompts.loading import find_tokenizer
from stoker_bench.model import MODEL
from stoker_bench.processes import STOKER, Process
from stoker_bench.redis_server import RedisServer
from stoker_bench.replay import client_session, replay
from stoker_bench.results import Outcome, Percentiles
from stoker_bench.routers import Contender, start_routers
from stoker_bench.scenario import Scenario, Setup, build, load_keyer
from stoker_bench.tables import Table
from stoker_sim.server import ReplicaConfig, SimulatedReplica

#: Filling the caches, then steady state, and at the end a look at the new fleet.
_FILL_SECONDS, _STEADY_SECONDS = 30, 15
#: From one replica being taken out to the next, and how much of that it spends loading.
_TURN_SECONDS, _LOAD_SECONDS = 20, 6
_RETURN_SECONDS = 5
_FIGURES = ("hit %", "p90 ms", "p99 ms", "failed")
_WHOLE_ANSWER = 2**20


def seconds_for(replicas: int) -> int:
    return _FILL_SECONDS + 2 * _STEADY_SECONDS + replicas * _TURN_SECONDS


@dataclass(frozen=True, slots=True)
class _Run:
    outcomes: list[Outcome]
    #: When each replica was taken out, and when it was back, in seconds of the run.
    absences: list[tuple[float, float]]


def measure_warming(setup: Setup, rate: float, on_step: Callable[[], object]) -> Table:
    """A hit rate here is of the tokens that one pooled cache would have held: the shared ones."""
    scenario = build(setup)
    runs = [_run(setup, scenario, rate, warms, on_step) for warms in (False, True)]
    arrivals = scenario.arrivals(rate)
    rows: dict[str, list[str]] = {}
    for run in runs:
        for phase, spans in _phases(run.absences).items():
            numbers = [n for n, at in enumerate(arrivals) if any(a <= at < b for a, b in spans)]
            rows.setdefault(phase, [phase]).extend(_figures(scenario, run.outcomes, numbers))
    columns = [f"{kind} {figure}" for kind in ("cold", "warmed") for figure in _FIGURES]
    title = f"{scenario.workload.name} at {rate:.0f} requests/s, on simulated replicas"
    return Table(title, ["phase", *columns], list(rows.values()))


def _phases(absences: list[tuple[float, float]]) -> dict[str, list[tuple[float, float]]]:
    starts = [out for out, _ in absences]
    end = max(starts[-1] + _TURN_SECONDS, absences[-1][1])
    turns = enumerate(pairwise([*starts, end]), 1)
    return {
        "before": [(_FILL_SECONDS, starts[0])],
        **{f"replica {number}": [turn] for number, turn in turns},
        "after": [(end, math.inf)],
        "the whole rollout": [(starts[0], end)],
        "while one is out": absences,
        f"its first {_RETURN_SECONDS} s back": [
            (back, back + _RETURN_SECONDS) for _, back in absences
        ],
    }


def _figures(scenario: Scenario, outcomes: Sequence[Outcome], numbers: list[int]) -> list[str]:
    shared = sum(scenario.pooled_tokens[number] for number in numbers)
    if not shared:
        return ["-"] * len(_FIGURES)
    cached = sum(min(outcomes[n].cached or 0, scenario.pooled_tokens[n]) for n in numbers)
    times = Percentiles.of([outcomes[number].first_token * 1000 for number in numbers])
    failed = sum(outcomes[number].failed for number in numbers)
    return [f"{100 * cached / shared:.1f}", f"{times.p90:.0f}", f"{times.p99:.0f}", str(failed)]


def _run(
    setup: Setup, scenario: Scenario, rate: float, warms: bool, on_step: Callable[[], object]
) -> _Run:
    keyer = load_keyer(setup.tokenizer, setup.chat_template)
    files = str(find_tokenizer(setup.tokenizer)), str(setup.chat_template.resolve())
    config = partial(ReplicaConfig, MODEL, *files, stream_interval=_WHOLE_ANSWER, kv_events=True)
    replicas = [SimulatedReplica(config(hardware), keyer) for hardware in scenario.fleet]
    schedule = list(zip(scenario.arrivals(rate), scenario.workload.requests, strict=True))

    def start_stoker(processes: ExitStack) -> tuple[str, Process | None]:
        urls = [replica.url for replica in replicas]
        redis = ["--redis-url", processes.enter_context(RedisServer()).url]
        # A short interval stands in for the watch, which tells a router of a pod at once.
        flags = [*redis, "--health-check-interval-secs", "0.2", *["--learn"] * warms]
        (router,) = processes.enter_context(
            start_routers(Contender("stoker", "", " ".join(flags)), urls)
        )
        if not warms:
            return router.url, None
        command = [*STOKER, "warm", "--watch", *redis, "--worker-urls", *urls]
        return router.url, processes.enter_context(Process("stoker warm", command))

    async def run(processes: ExitStack) -> _Run:
        async with AsyncExitStack() as stack:
            for replica in replicas:
                await replica.start()
                stack.push_async_callback(replica.stop)
            url, warmer = await asyncio.to_thread(start_stoker, processes)
            session = await stack.enter_async_context(client_session())
            rolling = asyncio.create_task(_roll(replicas, warmer))
            outcomes = await replay(session, [url], MODEL, schedule, 60, on_step)
            return _Run(outcomes, await rolling)

    gc.freeze()
    with ExitStack() as processes:
        processes.callback(gc.unfreeze)
        return uvloop.run(run(processes))


async def _roll(
    replicas: Sequence[SimulatedReplica], warmer: Process | None
) -> list[tuple[float, float]]:
    began = monotonic()
    absences = []
    await asyncio.sleep(_FILL_SECONDS + _STEADY_SECONDS)
    for replica in replicas:
        taken_out = monotonic()
        replica.is_gated = True
        await asyncio.sleep(0.5)
        while replica.generations:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await replica.stop()
        await asyncio.sleep(_LOAD_SECONDS)
        done = f"{replica.url} warmed"
        before = warmer.output().count(done) if warmer else 0
        await replica.start()
        while warmer and warmer.output().count(done) == before:
            if monotonic() - taken_out > 180:
                raise StokerError(f"warming did not end: {warmer.output()[-500:]}")
            await asyncio.sleep(0.05)
        replica.is_gated = False
        absences.append((taken_out - began, monotonic() - began))
        await asyncio.sleep(max(taken_out + _TURN_SECONDS - monotonic(), 0.5))
    return absences
