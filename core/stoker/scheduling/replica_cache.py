"""One replica's part of the index: its blocks in the order in which it will evict them.

Two sources fill it: the prompts that routers have *placed* there, and the blocks that the engine
has *reported* in KV events. With exact keys they are the same blocks. With inexact keys they are
different hashes of the same tokens, so each source is counted apart, and the larger count stands.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from stoker.prompts.blocks import LARGEST_BLOCK, Key, block_sizes, depth_of, tokens_in
from stoker.scheduling.traits import Traits

# An entry is one int, to save memory: when the block was last used, in ticks of one placement,
# plus its tokens, which are a multiple of 64, plus these flags.
TICK = 2 * LARGEST_BLOCK
_TOKENS = TICK - 64
_REPORTED, _NEVER_PLACED = 1, 2
#: Where an engine that needs checkpoints saves its state: a prompt left an earlier one, or ended.
_BRANCH, _END = 4, 8
_KEPT_ON_USE = _REPORTED | _BRANCH | _END
#: Blocks used within this part of the oldest one's age are not moved up again. A larger part
#: saves more time on hot prefixes, and blurs the order of eviction more.
_LATELY = 32


class _GpuTier:
    """Which of a tiered replica's blocks are on its GPU, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.sizes: OrderedDict[int, int] = OrderedDict()
        self._room = capacity

    def use(self, blocks: Sequence[int], sizes: Sequence[int]) -> None:
        for block, size in zip(reversed(blocks), reversed(sizes), strict=True):
            self._room += self.sizes.pop(block, 0) - size
            self.sizes[block] = size
        while self._room < 0:
            self._room += self.sizes.popitem(last=False)[1]

    def drop(self, block: int) -> None:
        self._room += self.sizes.pop(block, 0)


class ReplicaCache:
    """The blocks that one replica holds in any tier. It keeps its own bit in `holders` in step."""

    def __init__(self, bit: int, holders: dict[int, int], gpu_tokens: int, traits: Traits) -> None:
        self.capacity = max(gpu_tokens, traits.host_tokens)
        #: How many times its capacity the cache has been seen to hold.
        self.scale = 1.0
        self.most_blocks = 0
        #: Least recently used first.
        self.entries: OrderedDict[int, int] = OrderedDict()
        self._bit = bit
        self._holders = holders
        self._placed_tokens = self._reported_tokens = 0
        #: The highest count at which it has evicted. The ends of prompts take room without being
        #: counted, so this is below its capacity. The latest count would follow every burst.
        self._full_at = 0
        self._needs_checkpoints = traits.needs_checkpoints
        self._gpu = _GpuTier(gpu_tokens) if traits.host_tokens else None

    @property
    def tokens(self) -> int:
        return max(self._placed_tokens, self._reported_tokens)

    @property
    def room(self) -> int:
        """The tokens that it can take before it evicts any."""
        return max((self._full_at or self.capacity) - self.tokens, 0)

    def oldest(self) -> int:
        return next(iter(self.entries.values()))

    def off_gpu(self, key: Key) -> int:
        """The tokens of this prompt that it holds, but would have to load first."""
        if self._gpu is None:
            return 0
        held, ready = (_tokens_held(key, tier) for tier in (self.entries, self._gpu.sizes))
        return max(held - ready, 0)

    def reusable(self, key: Key, held: int) -> int:
        """How many of the `held` tokens of this prompt the engine can skip."""
        if not self._needs_checkpoints:
            return held
        # A prompt's end lies past its last whole block, where only its own conversation follows.
        is_continued = key.opening is None or key.opening.digest in self.entries
        checkpoint = _BRANCH | _END if is_continued else _BRANCH
        for depth in range(min(depth_of(held), len(key.blocks)), 0, -1):
            if self.entries.get(key.blocks[depth - 1], 0) & checkpoint:
                return tokens_in(depth)
        return 0

    def place(self, key: Key, now: int) -> None:
        entries, blocks = self.entries, key.blocks
        checkpoints = self._checkpoints_of(blocks) if self._needs_checkpoints and blocks else ()
        if self._gpu:
            self._gpu.use(blocks, block_sizes(0, len(blocks)))
        fresh = 0
        if blocks and blocks[0] in entries:
            lately = now - (now - self.oldest()) // _LATELY

            def needs_moving(block: int) -> bool:
                entry = entries.get(block)
                return entry is None or entry < lately or bool(entry & _NEVER_PLACED)

            fresh = bisect_left(blocks, True, key=needs_moving)
        blocks, sizes = blocks[fresh:], block_sizes(fresh, len(blocks))
        if opening := key.opening:
            at = max(opening.depth - fresh, 0)
            blocks.insert(at, opening.digest)
            sizes = (*sizes[:at], 0, *sizes[at:])
        self._use(blocks, sizes, now)
        for block, flag in checkpoints:
            if block in entries:
                entries[block] |= flag
        self.trim()

    def report(self, blocks: Sequence[int], depth: int, on_gpu: bool, now: int) -> None:
        sizes = block_sizes(depth, depth + len(blocks))
        for block, size in zip(reversed(blocks), reversed(sizes), strict=True):
            if (entry := self.entries.get(block)) is None:
                entry = now + size + _NEVER_PLACED
                self._holders[block] = self._holders.get(block, 0) | self._bit
            if not entry & _REPORTED:
                self._reported_tokens += size
                self.entries[block] = entry | _REPORTED  # a known block keeps its place
        if self._gpu and on_gpu:
            self._gpu.use(blocks, sizes)
        self.trim()

    def demote(self, blocks: Iterable[int]) -> None:
        if self._gpu:
            for block in blocks:
                self._gpu.drop(block)

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if (entry := self.entries.pop(block, None)) is not None:
                self._release(block, entry)

    def forget_older_than(self, last_use: int, spares_reported: bool = False) -> None:
        while self.entries and (oldest := self.oldest()) < last_use:
            if spares_reported and oldest & _REPORTED:
                return
            self._release(*self.entries.popitem(last=False))

    def evict(self, blocks: Sequence[int]) -> None:
        """No event will come for an unreported block, so it goes when newer ones do."""
        last_use = min((self.entries[b] for b in blocks if b in self.entries), default=None)
        if last_use is not None:
            # Not the placed tokens, which run ahead of the events.
            self._full_at = max(self._full_at, self._reported_tokens)
            self.forget(blocks)
            self.forget_older_than(last_use - last_use % TICK, spares_reported=True)

    def trim(self) -> None:
        most_tokens, entries = self.capacity * self.scale, self.entries
        while (
            self._placed_tokens > most_tokens
            or self._reported_tokens > most_tokens
            or len(entries) > self.most_blocks
        ):
            self._release(*entries.popitem(last=False))

    def dump(self, now: int) -> tuple[list[int], list[int]]:
        """Only what was placed: each router hears the engine's events for itself."""
        placed = {b: entry for b, entry in self.entries.items() if not entry & _NEVER_PLACED}
        return list(placed), [(entry & ~_REPORTED) - now for entry in placed.values()]

    def restore(self, blocks: Sequence[int], entries: Sequence[int], now: int) -> None:
        for block, entry in zip(reversed(blocks), reversed(entries), strict=True):
            if block not in self.entries:
                self.entries[block] = (entry & ~(_REPORTED | _NEVER_PLACED)) + now
                self.entries.move_to_end(block, last=False)
                self._placed_tokens += entry & _TOKENS
                self._holders[block] = self._holders.get(block, 0) | self._bit
        self.trim()

    def _checkpoints_of(self, blocks: list[int]) -> list[tuple[int, int]]:
        def is_new(block: int) -> bool:
            return bool(self.entries.get(block, _NEVER_PLACED) & _NEVER_PLACED)

        known = bisect_left(blocks, True, key=is_new)
        return [(blocks[-1], _END), *([(blocks[known - 1], _BRANCH)] if known else [])]

    def _use(self, blocks: Sequence[int], sizes: Sequence[int], now: int) -> None:
        entries, holders, bit = self.entries, self._holders, self._bit
        entry = now
        # The engine evicts leaves first, so a prompt's first block must be its freshest.
        for block, size in zip(reversed(blocks), reversed(sizes), strict=True):
            fresh = now + size
            if (before := entries.get(block)) is None:
                self._placed_tokens += size
                holders[block] = holders[block] | bit if block in holders else bit
            else:
                entries.move_to_end(block)
                fresh += before & _KEPT_ON_USE
                if before & _NEVER_PLACED:
                    self._placed_tokens += size
            if entry != fresh:  # neighbours share one int object
                entry = fresh
            entries[block] = entry

    def _release(self, block: int, entry: int) -> None:
        if entry & _REPORTED:
            self._reported_tokens -= entry & _TOKENS
        if not entry & _NEVER_PLACED:
            self._placed_tokens -= entry & _TOKENS
        if self._gpu:
            self._gpu.drop(block)
        if others := self._holders.pop(block) ^ self._bit:
            self._holders[block] = others


def _tokens_held(key: Key, tier: OrderedDict[int, int]) -> int:
    return tokens_in(bisect_left(key.blocks, True, key=lambda block: block not in tier))
