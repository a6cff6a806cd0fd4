"""What each replica is believed to hold in its cache."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stoker.prompts.blocks import Key, block_tokens, tokens_in

DEFAULT_MAX_BLOCKS = 400_000
# The estimate of a cache's size may move this far from what the engine says. Generated tokens
# take room that the index does not see; a host-memory tier adds room that it is not told of.
_SMALLEST_SCALE, _LARGEST_SCALE = 0.5, 4.0
_SCALE_STEP = 1.02


@dataclass(slots=True)
class _Cache:
    capacity: int
    scale: float = 1.0
    tokens: int = 0
    #: Each hash with its size in tokens, least recently used first.
    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)


class CacheIndex:
    """A replica is one bit, so one lookup gives every holder of a block."""

    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._holders: dict[int, int] = {}
        self._caches: dict[int, _Cache] = {}

    def __len__(self) -> int:
        return sum(len(cache.blocks) for cache in self._caches.values())

    def add_replica(self, capacity: int) -> int:
        taken = sum(self._caches)
        bit = ~taken & (taken + 1)
        self._caches[bit] = _Cache(capacity)
        for other in self._caches:
            self._trim(other)
        return bit

    def remove_replica(self, bit: int) -> None:
        self.clear(bit)
        del self._caches[bit]

    def clear(self, bit: int) -> None:
        self.forget(bit, list(self._caches[bit].blocks))

    def match(self, key: Key, among: int) -> list[tuple[int, int]]:
        """Pairs of cached tokens and the replicas that hold just that many, longest first."""
        holders = self._holders.get
        tiers = []
        depth = 0
        for block in key.blocks:
            still = holders(block, 0) & among
            if still != among:
                tiers.append((depth, among & ~still))
                among = still
                if not among:
                    break
            depth += 1  # noqa: SIM113
        else:
            tiers.append((depth, among))
        matches = []
        for depth, replicas in reversed(tiers):
            opening = key.opening
            if opening and opening.depth == depth and (has := holders(opening.digest, 0) & replicas):
                matches.append((opening.tokens, has))
                replicas &= ~has
            if replicas:
                matches.append((tokens_in(depth), replicas))
        return matches

    def record(self, bit: int, key: Key) -> None:
        """The replica now holds this prompt."""
        cache = self._caches[bit]
        self._add(bit, cache, key.blocks, 0)
        if key.opening:
            self._insert(bit, cache, key.opening.digest, 0)
        # The engine evicts leaves first, so a prompt's first block must be its freshest.
        deque(map(cache.blocks.move_to_end, reversed(key.path)), maxlen=0)
        self._trim(bit)

    def store(self, bit: int, blocks: Sequence[int], depth: int) -> None:
        """The replica says that it holds these blocks, which follow `depth` others."""
        self._add(bit, self._caches[bit], blocks, depth)
        self._trim(bit)

    def forget(self, bit: int, blocks: Iterable[int]) -> None:
        cache = self._caches[bit]
        for block in blocks:
            if (size := cache.blocks.pop(block, None)) is not None:
                cache.tokens -= size
                self._release(bit, block)

    def correct(self, bit: int, predicted: int, cached: int) -> None:
        """Learn the cache's real size from a prediction that was wrong by half or more."""
        cache = self._caches[bit]
        if cache.tokens < 0.9 * cache.capacity * cache.scale:
            return  # nothing has been dropped yet, so size is not the cause
        if cached + 128 < predicted / 2:
            cache.scale = max(cache.scale / _SCALE_STEP, _SMALLEST_SCALE)
        elif predicted + 128 < cached / 2:
            cache.scale = min(cache.scale * _SCALE_STEP**4, _LARGEST_SCALE)

    def trust_removals(self, bit: int) -> None:
        """The replica reports its evictions, so the index need only guard against lost reports."""
        self._caches[bit].scale = 1.25

    def dump(self, bit: int) -> tuple[list[int], list[int]]:
        blocks = self._caches[bit].blocks
        return list(blocks), list(blocks.values())

    def restore(self, bit: int, blocks: Sequence[int], sizes: Sequence[int]) -> None:
        """Take in another router's dump, as older than anything seen here."""
        cache = self._caches[bit]
        for block, size in zip(reversed(blocks), reversed(sizes), strict=True):
            if block not in cache.blocks:
                self._insert(bit, cache, block, size)
                cache.blocks.move_to_end(block, last=False)
        self._trim(bit)

    def _add(self, bit: int, cache: _Cache, blocks: Sequence[int], first_depth: int) -> None:
        known = cache.blocks
        for depth, block in enumerate(blocks, first_depth):
            if block not in known:
                self._insert(bit, cache, block, block_tokens(depth))

    def _insert(self, bit: int, cache: _Cache, block: int, size: int) -> None:
        cache.blocks[block] = size
        cache.tokens += size
        others = self._holders.get(block)
        self._holders[block] = others | bit if others else bit

    def _trim(self, bit: int) -> None:
        cache = self._caches[bit]
        most_tokens = cache.capacity * cache.scale
        most_blocks = self._max_blocks // len(self._caches)
        while cache.tokens > most_tokens or len(cache.blocks) > most_blocks:
            block, size = cache.blocks.popitem(last=False)
            cache.tokens -= size
            self._release(bit, block)

    def _release(self, bit: int, block: int) -> None:
        if others := self._holders.pop(block) ^ bit:
            self._holders[block] = others
