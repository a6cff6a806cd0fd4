"""What each replica is believed to hold in its cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from statistics import median

from stoker.prompts.blocks import Key, tokens_in
from stoker.scheduling.replica_cache import TICK, ReplicaCache
from stoker.scheduling.traits import Traits

DEFAULT_MAX_BLOCKS = 400_000
#: A cache can be larger than the engine says, as with a storage tier. Each surprising hit or miss
#: moves the estimate by a step: a larger one learns sooner, and overshoots more.
_LARGEST_SCALE, _SCALE_STEP = 8.0, 1.05


@dataclass(slots=True, eq=False)
class Reservation:
    """Blocks that a replica is about to compute. They match as if cached, and evict nothing."""

    bit: int
    blocks: list[int]


class CacheIndex:
    """The blocks of every replica's cache, each an LRU list.

    A replica is one bit, so one lookup gives every holder of a block.
    """

    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        #: Told of the blocks that go when a replica leaves or loses its cache.
        self.on_loss: Callable[[list[int]], object] = lambda blocks: None
        self._holders: dict[int, int] = {}
        self._caches: dict[int, ReplicaCache] = {}
        self._reservations: dict[int, set[Reservation]] = {}
        self._now = 0
        self._horizon = 0.0

    def __len__(self) -> int:
        return sum(len(cache.entries) for cache in self._caches.values())

    def add_replica(self, gpu_tokens: int, traits: Traits = Traits()) -> int:  # noqa: B008
        taken = sum(self._caches)
        bit = ~taken & (taken + 1)
        self._caches[bit] = ReplicaCache(bit, self._holders, gpu_tokens, traits)
        self._reservations[bit] = set()
        self._share_out_blocks()
        return bit

    def remove_replica(self, bit: int) -> None:
        self.clear(bit)
        del self._caches[bit], self._reservations[bit]
        self._share_out_blocks()

    def clear(self, bit: int) -> None:
        for reservation in list(self._reservations[bit]):
            self.end_reservation(reservation)
        self.forget(bit, blocks := list(self._caches[bit].entries))
        self.on_loss([block for block in blocks if block not in self._holders])

    def fill(self, bit: int) -> tuple[int, int]:
        """The tokens that the replica is believed to hold, and its capacity with its host tier."""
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

    def off_gpu(self, bit: int, key: Key) -> int:
        """The tokens of this prompt that the replica would have to load from a slower tier."""
        return self._caches[bit].off_gpu(key)

    def reusable(self, bit: int, key: Key, held: int) -> int:
        """How many of the tokens that it holds of this prompt the engine can skip."""
        return self._caches[bit].reusable(key, held)

    def pressure(self, bit: int, tokens: int) -> float:
        """How recently used, beside other caches' oldest, is what these tokens would evict."""
        cache = self._caches[bit]
        excess = tokens - cache.room
        if excess <= 0 or not cache.tokens:
            return 0.0
        reach = min(len(cache.entries) * excess // cache.tokens, len(cache.entries) - 1)
        victim = cache.entries[next(islice(cache.entries, reach, None))]
        # Halves, so that noise does not break ties.
        return min(round(2 * self._horizon / (self._now - victim + TICK)), 8) / 2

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
        self._reservations[bit].add(reservation := Reservation(bit, blocks))
        return reservation

    def end_reservation(self, reservation: Reservation) -> None:
        """Its blocks stay only if they have been recorded since."""
        bit, holders = reservation.bit, self._holders
        if reservation not in self._reservations.get(bit, ()):
            return  # the replica has left, or has lost its cache
        self._reservations[bit].remove(reservation)
        cache = self._caches[bit]
        for block in reservation.blocks:
            if block not in cache.entries and (others := holders.pop(block, 0) & ~bit):
                holders[block] = others

    def record(self, bit: int, key: Key) -> None:
        """The replica now holds this prompt."""
        self._now += TICK
        self._caches[bit].place(key, self._now)

    def store(self, bit: int, blocks: Sequence[int], depth: int, on_gpu: bool = True) -> None:
        """The replica says that it holds these blocks, which follow `depth` others."""
        self._caches[bit].report(blocks, depth, on_gpu, self._now)

    def demote(self, bit: int, blocks: Iterable[int]) -> None:
        """The replica says that these blocks have left its GPU, and are still in another tier."""
        self._caches[bit].demote(blocks)

    def evict(self, bit: int, blocks: Sequence[int]) -> None:
        """The replica says that it has just evicted these blocks from its last tier."""
        self._caches[bit].evict(blocks)

    def forget(self, bit: int, blocks: Iterable[int]) -> None:
        self._caches[bit].forget(blocks)

    def found_evicted(self, bit: int, last_use: int) -> None:
        """The engine lacked a block last used then, so it has evicted all that is older too."""
        cache = self._caches[bit]
        # A recent block can be missed for other reasons, such as a prefill still under way.
        if cache.entries and 2 * last_use < self._now + cache.oldest():
            cache.scale = max(cache.scale / _SCALE_STEP, 1.0)
            cache.forget_older_than(last_use)

    def found_forgotten(self, bit: int) -> None:
        """The engine had a prefix that the index had dropped."""
        cache = self._caches[bit]
        if cache.tokens > 0.9 * cache.capacity * cache.scale:
            cache.scale = min(cache.scale * _SCALE_STEP, _LARGEST_SCALE)

    def dump(self, bit: int) -> tuple[list[int], list[int]]:
        """Blocks, oldest first, and their entries with times counted back from now."""
        return self._caches[bit].dump(self._now)

    def restore(self, bit: int, blocks: Sequence[int], entries: Sequence[int]) -> None:
        """Take in another router's dump, as older than anything seen here."""
        self._caches[bit].restore(blocks, entries, self._now)

    def _share_out_blocks(self) -> None:
        for cache in self._caches.values():
            cache.most_blocks = self._max_blocks // len(self._caches)
            cache.trim()
