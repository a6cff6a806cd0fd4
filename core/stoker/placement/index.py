"""What each replica is believed to hold in its cache."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from stoker.prompts.blocks import Key, block_tokens, tokens_in

DEFAULT_MAX_BLOCKS = 400_000
# An entry is one int: when it was last used, in ticks of one placement, plus its tokens.
_TICK = 2048
# A host-memory tier makes a cache larger than the engine says.
_LARGEST_SCALE = 8.0
_SCALE_STEP = 1.05


@dataclass(slots=True)
class _Cache:
    capacity: int
    scale: float = 1.0
    tokens: int = 0
    #: Least recently used first.
    entries: OrderedDict[int, int] = field(default_factory=OrderedDict)

    def oldest(self) -> int:
        return next(iter(self.entries.values()))


class CacheIndex:
    """A replica is one bit, so one lookup gives every holder of a block."""

    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._holders: dict[int, int] = {}
        self._caches: dict[int, _Cache] = {}
        self._now = 0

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
        self.forget(bit, list(self._caches[bit].entries))

    def match(self, key: Key, among: int) -> list[tuple[int, int]]:
        """Pairs of cached tokens and the replicas that hold just that many, longest first."""
        holders = self._holders.get
        tiers = []
        for depth, block in enumerate(key.blocks):
            if (still := holders(block, 0) & among) != among:
                tiers.append((depth, among ^ still))
                if not (among := still):
                    break
        else:
            tiers.append((len(key.blocks), among))
        matches = []
        opening = key.opening
        for depth, replicas in reversed(tiers):
            if opening and opening.depth == depth and (has := holders(opening.digest, 0) & replicas):
                matches.append((opening.tokens, has))
                replicas ^= has
            if replicas:
                matches.append((tokens_in(depth), replicas))
        return matches

    def victim_age(self, bit: int, tokens: int) -> float:
        """How many placements ago the replica last used what these new tokens would evict."""
        cache = self._caches[bit]
        excess = tokens + cache.tokens - cache.capacity
        if excess <= 0 or not cache.tokens:
            return math.inf
        reach = min(len(cache.entries) * excess // cache.tokens, len(cache.entries) - 1)
        return self._now // _TICK - next(islice(cache.entries.values(), reach, None)) // _TICK + 1

    def last_use(self, bit: int, block: int) -> int:
        return self._caches[bit].entries.get(block, self._now)

    def record(self, bit: int, key: Key) -> None:
        """The replica now holds this prompt."""
        self._now += _TICK
        sizes = _sizes(0, len(key.blocks))
        if key.opening:
            sizes.insert(key.opening.depth, 0)
        self._use(bit, key.path, sizes)

    def store(self, bit: int, blocks: Sequence[int], depth: int) -> None:
        """The replica says that it holds these blocks, which follow `depth` others."""
        entries = self._caches[bit].entries
        # Known blocks keep their place, which is behind their parents'.
        known = sum(block in entries for block in blocks)
        self._use(bit, blocks[known:], _sizes(depth + known, depth + len(blocks)))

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


def _sizes(first_depth: int, end_depth: int) -> list[int]:
    return list(map(block_tokens, range(first_depth, end_depth)))
