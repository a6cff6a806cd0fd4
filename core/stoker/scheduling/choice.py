"""The choice among replicas: pure functions of a snapshot, with the reason."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeVar

from stoker.scheduling.speeds import UNLIMITED, Rates

T = TypeVar("T")

# One set of weights for all traffic, fitted with `stoker bench compare --virtual`.
_STALL = 0.15  # how much a prefill's delay to each running request counts
_DECODE = 0.3  # how much slower decoding counts beside a later first token
_AWAY = 0.1  # the surcharge on prefill off the homes
_AWAY_UNSEEN = 10.0  # and more, as far as other routers act unseen
_WASTE = 10.0  # for each token computed again though another replica holds it
_EVICTION = 4.0  # for each token pushed out of a full cache
_THRASHING_PRESSURE = 1.5
_THRASHING = 6.0  # for each cached token on a replica that will evict it before its next use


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
    #: How many requests it can run at once.
    slots: int = UNLIMITED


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
    away = 1 + _AWAY + _AWAY_UNSEEN * unseen
    decode = _DECODE * answer * rates.step * rates.prefill
    most_cached = tiers[0][0]
    lowest, name, reason = math.inf, "", Reason.CACHED
    for cached, group in tiers:
        miss = prompt - cached
        waste = _WASTE * (most_cached - cached)
        if waste >= lowest:
            break
        for candidate, is_home, active, queued, slowness, pressure, slots in members(cached, group):
            prefill = miss * (1 + _STALL * active) * (1 if is_home else away)
            thrashing = _THRASHING * cached * max(pressure - _THRASHING_PRESSURE, 0)
            eviction = reuse * (_EVICTION * miss * pressure + thrashing)
            if active >= slots:  # it waits for others to end
                turn = answer * (rates.base / slots + rates.step) * rates.prefill
                prefill += (active - slots + 1) * turn
            cost = (queued + prefill + decode * active) * slowness + eviction + waste
            if cost < lowest:
                lowest, name = cost, candidate
                if waste:
                    reason = Reason.SPILLED
                elif len(tiers) == 1:
                    reason = Reason.HOME if is_home else Reason.BALANCED
    return name, reason
