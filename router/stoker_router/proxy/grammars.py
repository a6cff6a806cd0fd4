"""Keep a grammar that kills engines away from the rest of them."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stoker.registry.quarantine import Quarantine
from stoker.runtime.recent import Recent
from stoker_router.fleet.endpoint import Endpoint
from stoker_router.fleet.model import Model
from stoker_router.http.errors import RouterError
from stoker_router.http.upstream import UpstreamError
from stoker_router.proxy.attempt import Attempt

_REMEMBERED = 20_000
_MOST_COUNTED = 2000
_FIRST_TRY_SECONDS = 2.0
_COMPILE_FAILED = re.compile(rb"Failed to compile \w+ grammar|Grammar preprocessing timed out")


class Grammars:
    """What the router has seen each grammar do. They go by digest; their text is not kept."""

    def __init__(self, quarantine: Quarantine) -> None:
        #: Recent requests for each inline grammar, which tells what is worth warming.
        self.inline_uses: Counter[str] = Counter()
        self._quarantine = quarantine
        self._proven: Recent[str] = Recent(_REMEMBERED)
        self._first_tries: dict[str, asyncio.Event] = {}

    def count_inline(self, digest: str) -> None:
        self.inline_uses[digest] += 1
        if len(self.inline_uses) > _MOST_COUNTED:
            kept = self.inline_uses.most_common(_MOST_COUNTED // 2)
            self.inline_uses = Counter({digest: uses // 2 for digest, uses in kept if uses > 1})

    def refusal(self, digest: str) -> RouterError | None:
        if not self._quarantine.of(digest).is_quarantined:
            return None
        problem = f"replicas have died with the schema {digest} in flight"
        return RouterError(422, "schema_quarantined", f"{problem}; see `stoker schema release`")

    @asynccontextmanager
    async def trial(self, digest: str) -> AsyncIterator[None]:
        """A new grammar's first request goes ahead alone, for a moment, so that a burst of them
        cannot reach every replica before one has died.
        """
        if first := self._first_tries.get(digest):
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_TRY_SECONDS):
                    await first.wait()
            first.set()
        if refusal := self.refusal(digest):
            raise refusal
        if digest in self._proven or digest in self._first_tries:
            yield
            return
        self._first_tries[digest] = asyncio.Event()
        try:
            yield
        finally:
            self._first_tries.pop(digest).set()

    def failed_on(self, digest: str, model: Model) -> list[str]:
        return [name for name, each in model.endpoints.items() if digest in each.failed_grammars]

    def note_served(self, digest: str, endpoint: Endpoint) -> None:
        self._proven.add(digest)
        endpoint.failed_grammars.discard(digest)

    async def judge_failure(self, digest: str, failed: Attempt, may_retry: bool) -> bool:
        """Note what this failure says of its grammar, and return whether to try again."""
        exchange, endpoint = failed.exchange, failed.endpoint
        if type(exchange.error) is UpstreamError:
            if digest not in self._proven and await endpoint.has_died():
                self._quarantine.crashed(digest, endpoint.worker.name)
            return may_retry and not self._quarantine.of(digest).is_quarantined
        if exchange.outcome == 400 and _COMPILE_FAILED.search(said := exchange.held()):
            endpoint.failed_grammars.add(digest)
            endpoint.metrics.grammar_failures.inc()
            return b"timed out" in said  # another replica may be quicker; a bad grammar stays bad
        return may_retry
