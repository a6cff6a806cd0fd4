"""Carry one replica's KV events over to the index.

The engine names pages by its own hashes, and an event gives only the tokens after a parent page.
So the mirror remembers where in a prompt each page ends, to go on hashing from there.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from stoker.prompts.blocks import (
    TOKEN_BYTES,
    Chain,
    extend,
    pack,
    start_chain,
    tokens_before,
    tokens_in,
)
from stoker.scheduling.index import DEFAULT_MAX_BLOCKS, CacheIndex
from stoker.scheduling.replica import Replica
from stoker.wire.kv_events import BlockRemoved, BlockStored, KvEvent


@dataclass(slots=True, eq=False)
class _Run:
    """Pages that were stored together."""

    start: Chain
    tokens: bytes
    pages: "array[int]"
    end: Chain

    def after(self, page: int) -> Chain:
        if page == self.pages[-1]:
            return self.end
        page_bytes = len(self.tokens) // len(self.pages)
        return extend(self.start, self.tokens[: (self.pages.index(page) + 1) * page_bytes])[0]


class CacheMirror:
    """Each of its tables has at most `budget` entries. What it has had to forget is left to the
    index's own estimate.
    """

    def __init__(self, index: CacheIndex, replica: Replica, model: str) -> None:
        self.budget = DEFAULT_MAX_BLOCKS
        self._index = index
        self._replica = replica
        self._bit = replica.bit
        self._model = model
        self._runs: OrderedDict[_Run, None] = OrderedDict()
        self._run_weight = 0
        self._run_of: dict[int, _Run] = {}
        #: The page with which blocks become whole, and its tiers: GPU, host memory or storage.
        self._completes: OrderedDict[int, tuple[tuple[int, ...], frozenset[str | None]]] = (
            OrderedDict()
        )
        self._tiers: dict[frozenset[str | None], frozenset[str | None]] = {}

    def __len__(self) -> int:
        return self._run_weight + len(self._completes)

    def apply(self, events: Iterable[KvEvent], is_history: bool = False) -> None:
        """History is older than what the router has placed there, so its flushes spare that."""
        self._replica.reports_evictions = True
        for event in events:
            if isinstance(event, BlockStored):
                self._store(event)
            elif isinstance(event, BlockRemoved):
                self._remove(event)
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
        self._runs.clear()
        self._run_of.clear()
        self._completes.clear()
        self._run_weight = 0

    def _store(self, event: BlockStored) -> None:
        pages, ids = event.block_hashes, event.token_ids
        if not ids or len(ids) != len(pages) * event.block_size:
            return
        if event.parent_block_hash is None:
            start = start_chain(self._model, event.lora_name or "", event.cache_salt or "")
        elif parent := self._run_of.get(event.parent_block_hash):
            self._runs.move_to_end(parent)
            start = parent.after(event.parent_block_hash)
        else:
            return
        if isinstance(ids[0], tuple):
            ids = [token for token, _ in cast(list[tuple[int, int]], ids)]
        tokens = pack(cast(list[int], ids))
        end, blocks = extend(start, tokens)
        _, first_depth, _ = start
        self._index.store(self._bit, blocks, first_depth)
        for depth, block in enumerate(blocks, first_depth + 1):
            page = pages[(tokens_in(depth) - tokens_before(start) - 1) // event.block_size]
            known, tiers = self._completes.get(page, ((), frozenset()))
            known = known if block in known else (*known, block)
            self._completes[page] = known, self._interned(tiers | {event.medium})
        run = _Run(start, tokens, array("q", pages), end)
        self._runs[run] = None
        self._run_weight += _weight(run)
        self._run_of.update(dict.fromkeys(pages, run))
        while self._run_weight > self.budget:
            self._drop(next(iter(self._runs)))
        while len(self._completes) > self.budget:
            self._completes.popitem(last=False)

    def _remove(self, event: BlockRemoved) -> None:
        for page in self._completes.keys() & event.block_hashes:
            blocks, tiers = self._completes[page]
            if left := tiers - {event.medium}:
                self._completes[page] = blocks, self._interned(left)
                continue
            del self._completes[page]
            self._index.forget(self._bit, blocks)

    def _drop(self, run: _Run) -> None:
        del self._runs[run]
        self._run_weight -= _weight(run)
        for page in run.pages:
            if self._run_of.get(page) is run:
                del self._run_of[page]

    def _interned(self, tiers: frozenset[str | None]) -> frozenset[str | None]:
        return self._tiers.setdefault(tiers, tiers)


def _weight(run: _Run) -> int:
    """Memory, in units of one table entry (about 100 bytes)."""
    return 8 + len(run.pages) + len(run.tokens) // (25 * TOKEN_BYTES)
