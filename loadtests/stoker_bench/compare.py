"""Plan and run a comparison: every contender on every workload, repeated."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from multiprocessing import get_context

import tokenizers

from stoker_bench.results import Result
from stoker_bench.routers import PEERS, Contender, install_peer
from stoker_bench.scenario import Setup, build
from stoker_bench.trial import Trial, run_trial


@dataclass(frozen=True, slots=True)
class Plan:
    """Which routers to compare, on which workloads, and at what load."""

    setups: Sequence[Setup]
    contenders: Sequence[Contender]
    router_counts: Sequence[int]
    repeats: int
    #: The request rate as a share of `Scenario.saturation`, unless `rate` gives it outright.
    load: float
    rate: float | None
    pace: float | None

    @property
    def families(self) -> set[str]:
        return {contender.family for contender in self.contenders}


@dataclass(slots=True)
class Entry:
    """One contender on one workload, with a result for each repeat."""

    workload: str
    family: str
    settings: str
    routers: int
    rate: float
    runs: list[Result] = field(default_factory=list)
    #: Whether these settings stand for their family.
    is_best: bool = True

    @property
    def p90(self) -> float:
        return statistics.fmean(run.first_token.p90 for run in self.runs)

    @property
    def hit_rate(self) -> float | None:
        rates = [run.hit_rate for run in self.runs if run.hit_rate is not None]
        return statistics.fmean(rates) if rates else None

    @property
    def pooled_hit_rate(self) -> float:
        return statistics.fmean(run.pooled_hit_rate for run in self.runs)


def compare(plan: Plan, jobs: int, on_step: Callable[[str], object]) -> list[Entry]:
    """Each repeat has a seed of its own. After the first, only a peer's best settings go on."""
    for family in set(PEERS) & plan.families:
        install_peer(family)
    contenders = plan.contenders
    entries: list[Entry] = []
    with ProcessPoolExecutor(
        jobs, get_context("spawn"), partial(tokenizers.set_max_threads, 1)
    ) as pool:

        def run(pairs: Iterable[tuple[Entry, Trial]]) -> list[Result]:
            pairs = list(pairs)
            batches = in_batches([trial for _, trial in pairs])
            finished = (result for batch in batches for result in pool.map(run_trial, batch))
            results = []
            try:
                for (entry, _), result in zip(pairs, finished, strict=True):
                    on_step(f"{entry.workload}: {entry.family}")
                    results.append(result)
            except BaseException:
                pool.shutdown(cancel_futures=True)
                raise
            return results

        for setup in plan.setups:
            running = [_enter(plan, setup, c, n) for n in plan.router_counts for c in contenders]
            entries += [entry for entry, _ in running]
            for repeat in range(plan.repeats):
                pairs = [(entry, _reseeded(plan, trial, repeat)) for entry, trial in running]
                for (entry, _), result in zip(pairs, run(pairs), strict=True):
                    entry.runs.append(result)
                running = _best_settings(running)
    return entries


def in_batches(trials: Iterable[Trial]) -> Iterator[list[Trial]]:
    """The trials in their order, grouped into those that may share the machine.

    A run of Dynamo, with its frontend and its workers, takes several times the CPU of any other.
    Side by side with it, every run would measure the wait for a core.
    """
    for is_dynamo, group in groupby(trials, lambda trial: trial.contender.is_dynamo):
        batch = list(group)
        yield from ([trial] for trial in batch) if is_dynamo else [batch]


def steps_in(plan: Plan) -> int:
    settings = len(plan.contenders)
    families = len(plan.families)
    runs = len(plan.router_counts) * (settings + families * (plan.repeats - 1))
    return len(plan.setups) * runs


def _enter(plan: Plan, setup: Setup, contender: Contender, routers: int) -> tuple[Entry, Trial]:
    scenario = build(setup)
    rate = plan.rate or plan.load * scenario.saturation
    entry = Entry(scenario.workload.name, contender.family, contender.settings, routers, rate)
    return entry, Trial(setup, contender, routers, rate, plan.pace and plan.pace * setup.speed)


def _reseeded(plan: Plan, trial: Trial, repeat: int) -> Trial:
    setup = replace(
        trial.setup, size=replace(trial.setup.size, seed=trial.setup.size.seed + repeat)
    )
    return replace(trial, setup=setup, rate=plan.rate or plan.load * build(setup).saturation)


def _best_settings(pairs: list[tuple[Entry, Trial]]) -> list[tuple[Entry, Trial]]:
    def rank(entry: Entry) -> tuple[float, float]:
        # Overloaded runs all end at the same time limit, and differ in how many requests fail.
        failures = entry.runs[0].failures / entry.runs[0].requests
        return failures if failures > 0.1 else 0, entry.p90

    for entry, _ in pairs:
        rivals = [e for e, _ in pairs if (e.family, e.routers) == (entry.family, entry.routers)]
        entry.is_best = entry is min(rivals, key=rank)
    return [pair for pair in pairs if pair[0].is_best]
