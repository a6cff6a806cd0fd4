"""The choice among replicas: pure functions of a snapshot, with the reason."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from stoker.placement.speeds import Rates

P = dict(t=0.5, tu=10.0, waste=4.0, dec=2.0, stall=1.0, ww=1.0)


class Policy(StrEnum):
    PREFIX = "prefix"
    ROUND_ROBIN = "round_robin"
    LEAST_LOAD = "least_load"


class Reason(StrEnum):
    CACHED = "cached"
    HOME = "home"
    BALANCED = "balanced"
    SPILLED = "spilled"
    ROUND_ROBIN = "round_robin"
    LEAST_LOAD = "least_load"
    UNKEYED = "unkeyed"
    PINNED = "pinned"


class Candidate(NamedTuple):
    name: str
    #: Tokens of this request that count as cached there.
    cached: int
    is_home: bool
    active: float
    #: Uncached prompt tokens waiting there.
    queued: float
    slowness: float = 1.0


class Demand(NamedTuple):
    prompt: int
    answer: float


def choose(
    candidates: Sequence[Candidate], demand: Demand, rates: Rates, unseen: float = 0.0
) -> tuple[Candidate, Reason]:
    most_cached = max(candidate.cached for candidate in candidates)
    away = 1 + P["t"] + P["tu"] * unseen
    decode = P["dec"] * demand.answer * rates.step * rates.prefill

    def cost(candidate: Candidate) -> float:
        _, cached, is_home, active, queued, slowness = candidate
        miss = demand.prompt - cached
        prefill = miss * (1 + P["stall"] * active) * (1 if is_home else away)
        return (queued + prefill + decode * active) * slowness + P["waste"] * (most_cached - cached)

    best = min(candidates, key=cost)
    if best.cached < most_cached:
        return best, Reason.SPILLED
    if any(candidate.cached < most_cached for candidate in candidates):
        return best, Reason.CACHED
    return best, Reason.HOME if best.is_home else Reason.BALANCED
