"""Carry one replica's KV events over to the index: from the engine's pages to our blocks."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import cast

from stoker.prompts.blocks import extend, pack, start_chain, tokens_before, tokens_in
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS, CacheIndex
from stoker.scheduling.pages import PageTable
from stoker.scheduling.replica import Replica
from stoker.wire.kv_events import GPU, BlockRemoved, BlockStored, KvEvent

#: The page table may take as much memory as the blocks of its budget do in the index.
_BYTES_A_BLOCK = 200
#: It has this many times the cache's tokens, since a hit keeps a page cached and sends no event.
_CACHES_REMEMBERED = 2

_Tiers = frozenset[str]


class CacheMirror:
    """Applies one replica's events to the index. What it has to forget for lack of memory is left
    to the index's own estimate.
    """

    def __init__(self, index: CacheIndex, replica: Replica, model: str) -> None:
        #: Bounds its memory, in blocks.
        self.budget = DEFAULT_MAX_BLOCKS
        self._index = index
        self._replica = replica
        self._bit = replica.bit
        self._model = model
        self._pages = PageTable()
        #: For a page that holds the last token of some blocks: those, and the tiers that have it.
        self._completes: OrderedDict[int, tuple[tuple[int, ...], _Tiers]] = OrderedDict()
        self._tiers: dict[_Tiers, _Tiers] = {}

    def apply(self, events: Iterable[KvEvent], is_history: bool = False) -> None:
        """History is older than what the router has placed there, so its removals spare that."""
        self._replica.reports_evictions = True
        for event in events:
            if isinstance(event, BlockStored):
                self._store(event)
            elif isinstance(event, BlockRemoved):
                self._remove(event, is_history)
            elif is_history:
                for blocks, _ in self._completes.values():
                    self._index.forget(self._bit, blocks)
                self._forget_pages()
            else:
                self.reset()

    def reset(self) -> None:
        """The replica's cache is empty."""
        self._index.clear(self._bit)
        self._forget_pages()

    def _forget_pages(self) -> None:
        self._pages = PageTable()
        self._completes.clear()

    def _store(self, event: BlockStored) -> None:
        pages = event.block_hashes
        if not event.token_ids or len(event.token_ids) != len(pages) * event.block_size:
            return
        start = (
            start_chain(self._model, event.lora_name or "", event.cache_salt or "")
            if event.parent_block_hash is None
            else self._pages.position_after(event.parent_block_hash)
        )
        tokens, end = _packed_tokens(event), None
        if start:
            end, blocks = extend(start, tokens)
            _, first_depth, _ = start
            tier = event.medium or GPU
            self._index.store(self._bit, blocks, first_depth, on_gpu=tier == GPU)
            for depth, block in enumerate(blocks, first_depth + 1):
                page = pages[(tokens_in(depth) - tokens_before(start) - 1) // event.block_size]
                known, tiers = self._completes.get(page, ((), frozenset()))
                known = known if block in known else (*known, block)
                self._completes[page] = known, self._interned(tiers | {tier})
        self._pages.add(pages, event.block_size, tokens, start, end)
        _, capacity = self._index.fill(self._bit)
        self._pages.shrink_to(self.budget * _BYTES_A_BLOCK, capacity * _CACHES_REMEMBERED)
        while len(self._completes) > self.budget:
            self._completes.popitem(last=False)

    def _remove(self, event: BlockRemoved, is_history: bool) -> None:
        gone: list[int] = []
        for page in self._completes.keys() & event.block_hashes:
            blocks, tiers = self._completes[page]
            if left := tiers - {event.medium or GPU}:
                self._completes[page] = blocks, self._interned(left)
                if GPU not in left:
                    self._index.demote(self._bit, blocks)
            else:
                del self._completes[page]
                gone += blocks
        if is_history:
            self._index.forget(self._bit, gone)
        else:
            self._index.evict(self._bit, gone)

    def _interned(self, tiers: _Tiers) -> _Tiers:
        return self._tiers.setdefault(tiers, tiers)


def _packed_tokens(event: BlockStored) -> bytes:
    ids = cast(list[int], event.token_ids)
    if isinstance(event.token_ids[0], tuple):
        ids = [token for token, _ in cast(list[tuple[int, int]], event.token_ids)]
    try:
        return pack(ids)
    except OverflowError:  # a picture's pad ids are 62 bits of its hash
        return pack([token & 0xFFFF_FFFF for token in ids])
