"""Keep a grammar that kills engines away from the rest of them."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stoker.registry.quarantine import Quarantine
from stoker_router.errors import RouterError

_REMEMBERED = 20_000
_MOST_COUNTED = 2000
_FIRST_TRY_SECONDS = 2.0


class Grammars:
    """Grammars go by digest. Their text is not kept."""

    def __init__(self, quarantine: Quarantine) -> None:
        #: Recent requests for each inline grammar, which tells what is worth warming.
        self.inline_uses: Counter[str] = Counter()
        self._quarantine = quarantine
        self._proven: OrderedDict[str, None] = OrderedDict()
        self._first_tries: dict[str, asyncio.Event] = {}

    def count_inline(self, digest: str) -> None:
        self.inline_uses[digest] += 1
        if len(self.inline_uses) > _MOST_COUNTED:
            kept = self.inline_uses.most_common(_MOST_COUNTED // 2)
            self.inline_uses = Counter({digest: uses // 2 for digest, uses in kept if uses > 1})

    def is_quarantined(self, digest: str) -> bool:
        return self._quarantine.of(digest).is_quarantined

    @asynccontextmanager
    async def admitted(self, digest: str) -> AsyncIterator[None]:
        """A new grammar's first request goes ahead alone, for a moment, so that a burst of them
        cannot reach every replica before one has died.
        """
        if first := self._first_tries.get(digest):
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_TRY_SECONDS):
                    await first.wait()
            first.set()
        if self.is_quarantined(digest):
            problem = f"replicas have died with the schema {digest} in flight"
            raise RouterError(422, "schema_quarantined", f"{problem}; see `stoker schema release`")
        if digest in self._proven or digest in self._first_tries:
            yield
            return
        self._first_tries[digest] = asyncio.Event()
        try:
            yield
        finally:
            self._first_tries.pop(digest).set()

    def served(self, digest: str) -> None:
        self._proven[digest] = None
        self._proven.move_to_end(digest)
        if len(self._proven) > _REMEMBERED:
            self._proven.popitem(last=False)

    def crashed(self, digest: str, worker: str) -> None:
        if digest not in self._proven:
            self._quarantine.crashed(digest, worker)
