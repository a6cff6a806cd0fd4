"""Replace every replica in turn under load, with warming and without."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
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
from stoker_bench.sim.server import ReplicaConfig, SimulatedReplica
from stoker_bench.tables import Table

#: Filling the caches, then steady state, and at the end a look at the new fleet.
_FILL_SECONDS, _STEADY_SECONDS = 20, 10
#: From one replica being taken out to the next, and how much of that it spends loading.
_TURN_SECONDS, _LOAD_SECONDS = 12, 6
_WHOLE_ANSWER = 2**20


def seconds_for(replicas: int) -> int:
    return _FILL_SECONDS + 2 * _STEADY_SECONDS + replicas * _TURN_SECONDS


@dataclass(frozen=True, slots=True)
class _Run:
    outcomes: list[Outcome]
    #: When each phase began, in seconds of the run.
    phases: dict[str, float]


def measure_rollout(setup: Setup, rate: float, on_step: Callable[[], object]) -> Table:
    """A hit rate here is of the tokens that one pooled cache would have held: the shared ones."""
    scenario = build(setup)
    runs = [_run(setup, scenario, rate, warms, on_step) for warms in (False, True)]
    arrivals = scenario.arrivals(rate)
    rows = []
    for phase in runs[0].phases:
        row = [phase]
        for run in runs:
            start = run.phases[phase]
            end = min((at for at in run.phases.values() if at > start), default=arrivals[-1] + 1)
            numbers = [number for number, at in enumerate(arrivals) if start <= at < end]
            row += _figures(scenario, run.outcomes, numbers)
        rows.append(row)
    columns = [f"{kind} {figure}" for kind in ("cold", "warmed") for figure in _FIGURES]
    title = f"{scenario.workload.name} at {rate:.0f} requests/s, on simulated replicas"
    return Table(title, ["phase", *columns], rows)


_FIGURES = ("hit %", "p90 ms", "p99 ms", "failed")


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


async def _roll(replicas: Sequence[SimulatedReplica], warmer: Process | None) -> dict[str, float]:
    began = monotonic()
    phases = {"before": float(_FILL_SECONDS)}
    await asyncio.sleep(_FILL_SECONDS + _STEADY_SECONDS)
    for number, replica in enumerate(replicas, 1):
        phases[f"replica {number}"] = (taken_out := monotonic()) - began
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
        await asyncio.sleep(taken_out + _TURN_SECONDS - monotonic())
    return phases | {"after": monotonic() - began}
