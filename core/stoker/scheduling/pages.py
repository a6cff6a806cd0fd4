"""Find where in a prompt one of the engine's pages ends.

The engine names pages by its own hashes, and an event gives only the tokens after a parent page.
To go on hashing from that parent, the router needs the tokens before it. At the default page size
every token is a page, so they are kept in flat arrays, at 12 bytes a token, and not in a dict.
"""

import struct
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from stoker.prompts.blocks import Chain, extend

_PAGE = struct.Struct("q")
#: A parent is nearly always within this many tokens of a run's end, where a template rewrites a
#: turn. More spares the search through all runs more often, and takes more memory.
_INDEXED_TOKENS = 8
_RUN_BYTES, _INDEX_ENTRY_BYTES = 700, 100


@dataclass(slots=True, eq=False)
class _Run:
    """Pages that were stored together."""

    #: Both are None if the page before the run is unknown.
    start: Chain | None
    end: Chain | None
    tokens: bytes
    pages: bytes
    #: Its pages that are in the table's dict.
    indexed: list[int]

    @property
    def size(self) -> int:
        fixed = _RUN_BYTES + _INDEX_ENTRY_BYTES * len(self.indexed)
        return fixed + len(self.pages) + len(self.tokens)

    def after(self, page: int) -> Chain | None:
        pages_before = self.pages.rfind(_PAGE.pack(page)) // _PAGE.size + 1
        pages = len(self.pages) // _PAGE.size
        if self.start is None or pages_before == pages:
            return self.end
        return extend(self.start, self.tokens[: len(self.tokens) // pages * pages_before])[0]


class PageTable:
    """The runs of pages that one replica has stored lately."""

    def __init__(self) -> None:
        #: Bytes of memory, roughly.
        self.size = 0
        #: Least recently used first, each with its number of tokens.
        self._runs: OrderedDict[_Run, int] = OrderedDict()
        self._run_of: dict[int, _Run] = {}
        self._tokens = 0

    def position_after(self, page: int) -> Chain | None:
        run = self._run_of.get(page) or self._search(page)
        if run is None:  # so that the search is not repeated
            self.add([page], 1, b"", None, None)
            return None
        self._runs.move_to_end(run)
        return run.after(page)

    def add(
        self,
        pages: list[int],
        page_size: int,
        tokens: bytes,
        start: Chain | None,
        end: Chain | None,
    ) -> None:
        packed = array("q", pages).tobytes()
        known = self._run_of.get(pages[-1])
        if known and packed in known.pages and (known.start or not start):  # now in another tier
            self._runs.move_to_end(known)
            return
        run = _Run(start, end, tokens if start else b"", packed, [])
        run.indexed = pages[-1 - _INDEXED_TOKENS // page_size :]
        self._run_of.update(dict.fromkeys(run.indexed, run))
        self._runs[run] = len(pages) * page_size
        self._tokens += len(pages) * page_size
        self.size += run.size

    def shrink_to(self, size: int, tokens: int) -> None:
        while self.size > size or self._tokens > tokens:
            run, run_tokens = self._runs.popitem(last=False)
            self.size -= run.size
            self._tokens -= run_tokens
            for page in run.indexed:
                if self._run_of.get(page) is run:
                    del self._run_of[page]

    def _search(self, page: int) -> _Run | None:
        wanted = _PAGE.pack(page)
        for run in reversed(self._runs):
            if wanted in run.pages:
                # Prompts branch at the same few places, such as the end of a system prompt.
                run.indexed.append(page)
                self._run_of[page] = run
                self.size += _INDEX_ENTRY_BYTES
                return run
        return None
