"""The choice among replicas: pure functions of a snapshot, with the reason."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from stoker.placement.speeds import Rates

P = dict(t=0.1, tu=10.0, waste=16.0, dec=0.2, stall=0.1, ev=4, q=2, dn=1.05, fl=1, up=1.002, pw=1,mx=4000, top=4)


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
    age: float = 0


class Demand(NamedTuple):
    prompt: int
    answer: float


def choose(
    candidates: Sequence[Candidate], demand: Demand, rates: Rates, unseen: float = 0.0, reuse: float = 0.0
) -> tuple[Candidate, Reason]:
    most_cached = max(candidate.cached for candidate in candidates)
    away = 1 + P["t"] + P["tu"] * unseen
    decode = P["dec"] * demand.answer * rates.step * rates.prefill

    ref = sorted(c.age for c in candidates)[len(candidates) // 2]
    ref = min(ref, P['mx'])

    def cost(candidate: Candidate) -> float:
        _, cached, is_home, active, queued, slowness, age = candidate
        miss = demand.prompt - cached
        prefill = miss * (1 + P["stall"] * active) * (1 if is_home else away)
        return (queued + prefill + decode * active) * slowness + P["waste"] * (most_cached - cached) + P['ev'] * reuse ** P['pw'] * miss * press(ref / age)

    best = min(candidates, key=cost)
    if best.cached < most_cached:
        return best, Reason.SPILLED
    if any(candidate.cached < most_cached for candidate in candidates):
        return best, Reason.CACHED
    return best, Reason.HOME if best.is_home else Reason.BALANCED


def press(x):
    x = min(x, P['top'])
    return round(x * P['q']) / P['q'] if P['q'] else x
