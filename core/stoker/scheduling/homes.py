"""Consistent hashing at an adaptive depth: popular prefixes spread and rare ones stick."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_SCORE_BITS = 30  # one digit of a Python int, where multiplying is fastest
_SCORE_MASK = (1 << _SCORE_BITS) - 1
#: A prompt's order of preference is worked out for this many replicas, and no further.
PREFERRED = 8
#: Up to this many replicas, sorting them all is the quickest way to the first few.
_MOST_SORTED = 48
_MOST_SUBGROUPS = 1024


def hash_point(name: str) -> int:
    """A replica's place in the hash. It is odd, so multiplying by it loses no bit."""
    return xxh3_64_intdigest(name.encode()) & _SCORE_MASK | 1


def home_count(share: float, replicas: int) -> int:
    """Enough homes that none gets more than half of a fair load from this prefix."""
    homes = 1
    while homes < 2 * replicas * share:
        homes *= 2
    return min(homes, replicas)


class HashGroup:
    """Replicas that a prefix can hash to. Each prefix ranks them in an order of its own."""

    def __init__(self, bits_by_point: Mapping[int, int], runners_up: Sequence[int] = ()) -> None:
        self.size = len(bits_by_point)
        self.bits = sum(bits_by_point.values())
        self._bits_by_point = bits_by_point
        self._points = list(bits_by_point)
        #: The best of the replicas that did not make it into this group.
        self._runners_up = runners_up
        self._subgroups: dict[tuple[int, int], HashGroup] = {}

    def bit_of(self, point: int) -> int:
        return self._bits_by_point[point]

    def preferred(self, digest: int, count: int = PREFERRED) -> list[int]:
        """The hash points that this prefix likes best, in order."""
        factor = digest & _SCORE_MASK | 1
        points = self._points
        if self.size > _MOST_SORTED and count <= PREFERRED:
            points = list(self._front_runners(factor, count))
        ranked = sorted(points, key=lambda point: factor * point & _SCORE_MASK)
        return [*ranked, *self._runners_up][:count]

    def subgroup(self, digest: int, size: int) -> "HashGroup":
        """The homes of a popular prefix. Many requests ask for them, so they are remembered."""
        if (group := self._subgroups.get((digest, size))) is None:
            if len(self._subgroups) >= _MOST_SUBGROUPS:
                self._subgroups.clear()
            order = self.preferred(digest, size + PREFERRED)
            members = {point: self._bits_by_point[point] for point in order[:size]}
            group = self._subgroups[digest, size] = HashGroup(members, order[size:])
        return group

    def _front_runners(self, factor: int, count: int) -> Iterator[int]:
        """At least `count` points, with the lowest scores. A loop over all takes ten times as long.

        One multiplication gives every score, and the fourth byte of each lane is its top byte.
        """
        top_bytes = (self._lanes * factor).to_bytes(8 * self.size, "little")[3::8]
        for value in range(256):
            at = -1
            while (at := top_bytes.find(value, at + 1)) >= 0:
                count -= 1
                yield self._points[at]
            if count <= 0:
                return

    @cached_property
    def _lanes(self) -> int:
        """All points in one number, 64 bits for each, shifted so that a score ends at bit 32."""
        lanes = ((point << 32 - _SCORE_BITS).to_bytes(8, "little") for point in self._points)
        return int.from_bytes(b"".join(lanes), "little")


class Homes(NamedTuple):
    """The replicas on which a prefix should live."""

    bits: int
    #: The hash points of the first few replicas in this prompt's order of preference.
    preferred: list[int]
    #: How many hashes of the path are popular enough to have several homes.
    shared: int
    #: The homes of that popular part.
    of_shared: HashGroup


def find_homes(path: Sequence[int], shares: Iterable[tuple[int, float]], fleet: HashGroup) -> Homes:
    """Wherever the share drops, the prefix takes the top homes among its parent's homes."""
    group, depth = fleet, 0
    for depth, share in shares:
        wanted = home_count(share, fleet.size) if share else 1
        if wanted == 1:
            preferred = group.preferred(path[depth])
            return Homes(group.bit_of(preferred[0]), preferred, depth, group)
        if wanted < group.size:
            group = group.subgroup(path[depth], wanted)
    # The whole prompt is popular. It keeps the first home that it had while it was rare.
    return Homes(group.bits, group.preferred(path[depth]), len(path), group)
