"""The choice among replicas: pure functions of a snapshot, with the reason."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeVar

from stoker.placement.speeds import Rates

T = TypeVar("T")
P = dict(f=6, th=1.5, t=0.1, tu=10.0, waste=10.0, dec=0.3, stall=0.15, ev=4)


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
    is_home: bool
    active: int
    #: Uncached prompt tokens waiting there.
    queued: int
    #: How many times longer than a typical replica it takes.
    slowness: float = 1.0
    #: How recently used the tokens are that this request would evict there: 1 is typical, 2 is
    #: half as old, and 0 means that there is room.
    pressure: float = 0.0


class Conditions(NamedTuple):
    rates: Rates = Rates()
    #: The share of the replicas' load that comes from routers that we do not hear of.
    unseen: float = 0.0
    #: The share of prompt tokens that are found cached, which is what a cached token is worth.
    reuse: float = 0.0


def choose(
    tiers: Sequence[tuple[int, T]],
    members: Callable[[int, T], Iterable[Candidate]],
    prompt: int,
    answer: float,
    conditions: Conditions,
) -> tuple[str, Reason]:
    """The replica where this request adds the least delay, to itself and to others.

    `tiers` groups the replicas by cached tokens, most first, and `members` lists a group in hash
    order, which breaks ties. Costs are in tokens of prefill on a typical replica.
    """
    rates, unseen, reuse = conditions
    away = 1 + P["t"] + P["tu"] * unseen
    decode = P["dec"] * answer * rates.step * rates.prefill
    most_cached = tiers[0][0]
    lowest, name, reason = math.inf, "", Reason.CACHED
    for cached, group in tiers:
        miss = prompt - cached
        waste = P["waste"] * (most_cached - cached)
        if waste >= lowest:
            break
        for candidate, is_home, active, queued, slowness, pressure in members(cached, group):
            prefill = miss * (1 + P["stall"] * active) * (1 if is_home else away)
            eviction = reuse * (P["ev"] * miss * pressure + P["f"] * cached * max(pressure - P["th"], 0))
            cost = (queued + prefill + decode * active) * slowness + eviction + waste
            if cost < lowest:
                lowest, name = cost, candidate
                if waste:
                    reason = Reason.SPILLED
                elif len(tiers) == 1:
                    reason = Reason.HOME if is_home else Reason.BALANCED
    return name, reason
