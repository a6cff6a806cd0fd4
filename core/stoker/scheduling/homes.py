"""Consistent hashing at an adaptive depth: popular prefixes spread and rare ones stick."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_SCORE_BITS = 30  # one digit of a Python int, where multiplying is fastest
_SCORE_MASK = (1 << _SCORE_BITS) - 1


def hash_point(name: str) -> int:
    """A replica's place in the hash. It is odd, so multiplying by it loses no bit."""
    return xxh3_64_intdigest(name.encode()) & _SCORE_MASK | 1


def home_count(share: float, replicas: int) -> int:
    """Enough homes that none gets more than half of a fair load from this prefix."""
    homes = 1
    while homes < 2 * replicas * share:
        homes *= 2
    return min(homes, replicas)


class Homes(NamedTuple):
    """The replicas on which a prefix should live."""

    #: Every replica's hash point, in the order in which this prompt prefers them.
    order: list[int]
    #: The first `wanted` of them are its homes.
    wanted: int
    #: How many hashes of the path are popular enough to have several homes.
    shared: int
    #: How many homes that popular part has.
    spread: int


def find_homes(
    path: Sequence[int], shares: Iterable[tuple[int, float]], points: Collection[int]
) -> Homes:
    """Wherever the share drops, the prefix takes the top homes among its parent's homes."""
    order = list(points)
    count, depth = len(order), 0
    for depth, share in shares:
        wanted = home_count(share, len(order)) if share else 1
        if wanted < count or wanted == 1:
            order[:count] = _ranked(path[depth], order[:count])
            if wanted == 1:
                return Homes(order, 1, depth, count)
            count = wanted
    # The whole prompt is popular. It keeps the first home that it had while it was rare.
    order[:count] = _ranked(path[depth], order[:count])
    return Homes(order, count, len(path), count)


def _ranked(digest: int, points: list[int]) -> list[int]:
    factor = digest & _SCORE_MASK | 1
    return sorted(points, key=lambda point: factor * point & _SCORE_MASK)
