"""What each replica is believed to hold in its cache."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from statistics import median

from stoker.prompts.blocks import LARGEST_BLOCK, Key, block_sizes, tokens_in

DEFAULT_MAX_BLOCKS = 400_000
# An entry is one int: when it was last used, in ticks of one placement, plus its tokens.
_TICK = 2 * LARGEST_BLOCK
# A host-memory tier makes a cache larger than the engine says.
_LARGEST_SCALE = 8.0
_SCALE_STEP = 1.05
_MOMENT = 32  # a part of the time since a cache's oldest entry was used


@dataclass(slots=True, eq=False)
class Reservation:
    """Blocks that a replica is about to compute. They match as if cached, and evict nothing."""

    bit: int
    blocks: list[int]


@dataclass(slots=True)
class _Cache:
    capacity: int
    scale: float = 1.0
    tokens: int = 0
    #: Least recently used first.
    entries: OrderedDict[int, int] = field(default_factory=OrderedDict)
    reservations: set[Reservation] = field(default_factory=set)

    def oldest(self) -> int:
        return next(iter(self.entries.values()))


class CacheIndex:
    """The blocks of every replica's cache, each an LRU list.

    A replica is one bit, so one lookup gives every holder of a block.
    """

    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        #: Told of the blocks that go when a replica leaves or loses its cache.
        self.on_loss: Callable[[list[int]], object] = lambda blocks: None
        self._holders: dict[int, int] = {}
        self._caches: dict[int, _Cache] = {}
        self._now = 0
        self._horizon = 0.0

    def __len__(self) -> int:
        return sum(len(cache.entries) for cache in self._caches.values())

    def add_replica(self, capacity: int) -> int:
        taken = sum(self._caches)
        bit = ~taken & (taken + 1)
        self._caches[bit] = _Cache(capacity)
        for other, cache in self._caches.items():
            self._trim(other, cache)
        return bit

    def remove_replica(self, bit: int) -> None:
        self.clear(bit)
        del self._caches[bit]

    def clear(self, bit: int) -> None:
        for reservation in list(self._caches[bit].reservations):
            self.end_reservation(reservation)
        self.forget(bit, blocks := list(self._caches[bit].entries))
        self.on_loss([block for block in blocks if block not in self._holders])

    def fill(self, bit: int) -> tuple[int, int]:
        """The tokens that the replica is believed to hold, and its capacity."""
        return min(self._caches[bit].tokens, self._caches[bit].capacity), self._caches[bit].capacity

    def match(self, key: Key, among: int) -> list[tuple[int, int]]:
        """Pairs of cached tokens and the replicas that hold just that many, longest first."""
        holders = self._holders.get
        tiers = []
        depth = 0
        for replicas, run in groupby(map(holders, key.blocks)):
            if (still := (replicas or 0) & among) != among:
                tiers.append((depth, among ^ still))
                if not (among := still):
                    break
            depth += len(list(run))
        else:
            tiers.append((depth, among))
        matches = []
        opening = key.opening
        for depth, replicas in reversed(tiers):
            if (
                opening
                and opening.depth == depth
                and (has := holders(opening.digest, 0) & replicas)
            ):
                matches.append((opening.tokens, has))
                replicas ^= has
            if replicas:
                matches.append((tokens_in(depth), replicas))
        return matches

    def pressure(self, bit: int, tokens: int) -> float:
        """How recently used, beside other caches' oldest, is what these tokens would evict."""
        cache = self._caches[bit]
        excess = tokens + cache.tokens - cache.capacity
        if excess <= 0 or not cache.tokens:
            return 0.0
        reach = min(len(cache.entries) * excess // cache.tokens, len(cache.entries) - 1)
        victim = cache.entries[next(islice(cache.entries, reach, None))]
        # Halves, so that noise does not break ties.
        return min(round(2 * self._horizon / (self._now - victim + _TICK)), 8) / 2

    def measure_horizon(self) -> None:
        ages = [self._now - cache.oldest() for cache in self._caches.values() if cache.entries]
        self._horizon = median(ages) if ages else 0

    def last_use(self, bit: int, block: int) -> int:
        return self._caches[bit].entries.get(block, self._now)

    def reserve(self, bit: int, key: Key, cached_blocks: int) -> Reservation:
        """Let the next requests with this prefix follow a request that has just been sent."""
        holders, wanted, blocks = self._holders, key.blocks[cached_blocks:], []
        if key.opening:
            wanted.append(key.opening.digest)
        for block in wanted:
            if not (others := holders.get(block, 0)) & bit:
                holders[block] = others | bit
                blocks.append(block)
        self._caches[bit].reservations.add(reservation := Reservation(bit, blocks))
        return reservation

    def end_reservation(self, reservation: Reservation) -> None:
        """Its blocks stay only if they have been recorded since."""
        bit, holders = reservation.bit, self._holders
        cache = self._caches.get(bit)
        if cache is None or reservation not in cache.reservations:
            return  # the replica has left, or has lost its cache
        cache.reservations.remove(reservation)
        for block in reservation.blocks:
            if block not in cache.entries and (others := holders.pop(block, 0) & ~bit):
                holders[block] = others

    def record(self, bit: int, key: Key) -> None:
        """The replica now holds this prompt."""
        self._now = now = self._now + _TICK
        cache, blocks = self._caches[bit], key.blocks
        entries = cache.entries
        fresh = 0
        if blocks and blocks[0] in entries:
            # What was used a moment ago is far from eviction, and need not move up again.
            lately = now - (now - cache.oldest()) // _MOMENT
            fresh = bisect_left(
                blocks, True, key=lambda block: entries.get(block, -math.inf) < lately
            )
        blocks, sizes = blocks[fresh:], block_sizes(fresh, len(blocks))
        if opening := key.opening:
            at = max(opening.depth - fresh, 0)
            blocks.insert(at, opening.digest)
            sizes = (*sizes[:at], 0, *sizes[at:])
        self._use(bit, blocks, sizes)

    def store(self, bit: int, blocks: Sequence[int], depth: int) -> None:
        """The replica says that it holds these blocks, which follow `depth` others."""
        entries = self._caches[bit].entries
        # Known blocks keep their place, which is behind their parents'.
        known = sum(block in entries for block in blocks)
        self._use(bit, blocks[known:], block_sizes(depth + known, depth + len(blocks)))

    def forget(self, bit: int, blocks: Iterable[int]) -> None:
        cache = self._caches[bit]
        for block in blocks:
            if (entry := cache.entries.pop(block, None)) is not None:
                self._release(bit, cache, block, entry)

    def found_evicted(self, bit: int, last_use: int) -> None:
        """The engine lacked a block last used then, so it has evicted all that is older too."""
        cache = self._caches[bit]
        # A recent block can be missed for other reasons, such as a prefill still under way.
        if cache.entries and 2 * last_use < self._now + cache.oldest():
            cache.scale = max(cache.scale / _SCALE_STEP, 1.0)
            while cache.entries and cache.oldest() < last_use:
                self._release(bit, cache, *cache.entries.popitem(last=False))

    def found_forgotten(self, bit: int) -> None:
        """The engine had a prefix that the index had dropped."""
        cache = self._caches[bit]
        if cache.tokens > 0.9 * cache.capacity * cache.scale:
            cache.scale = min(cache.scale * _SCALE_STEP, _LARGEST_SCALE)

    def dump(self, bit: int) -> tuple[list[int], list[int]]:
        """Blocks, oldest first, and their entries with times counted back from now."""
        entries = self._caches[bit].entries
        return list(entries), [entry - self._now for entry in entries.values()]

    def restore(self, bit: int, blocks: Sequence[int], entries: Sequence[int]) -> None:
        """Take in another router's dump, as older than anything seen here."""
        cache = self._caches[bit]
        for block, entry in zip(reversed(blocks), reversed(entries), strict=True):
            if block not in cache.entries:
                cache.entries[block] = entry + self._now
                cache.entries.move_to_end(block, last=False)
                cache.tokens += entry % _TICK
                self._holders[block] = self._holders.get(block, 0) | bit
        self._trim(bit, cache)

    def _use(self, bit: int, blocks: Sequence[int], sizes: Sequence[int]) -> None:
        cache, holders, now = self._caches[bit], self._holders, self._now
        entries = cache.entries
        entry = now
        # The engine evicts leaves first, so a prompt's first block must be its freshest.
        for block, size in zip(reversed(blocks), reversed(sizes), strict=True):
            if block in entries:
                entries.move_to_end(block)
            else:
                cache.tokens += size
                holders[block] = holders[block] | bit if block in holders else bit
            if entry != now + size:  # neighbours share one int object
                entry = now + size
            entries[block] = entry
        self._trim(bit, cache)

    def _trim(self, bit: int, cache: _Cache) -> None:
        most_tokens = cache.capacity * cache.scale
        most_blocks = self._max_blocks // len(self._caches)
        while cache.tokens > most_tokens or len(cache.entries) > most_blocks:
            self._release(bit, cache, *cache.entries.popitem(last=False))

    def _release(self, bit: int, cache: _Cache, block: int, entry: int) -> None:
        cache.tokens -= entry % _TICK
        if others := self._holders.pop(block) ^ bit:
            self._holders[block] = others
