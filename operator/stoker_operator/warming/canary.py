"""Notice a flush or a restart, by one page of cache that only warming uses."""

from stoker.wire.reports import RankLoad, ServerInfo
from stoker_operator.warming.engine import Engine
from stoker_operator.warming.items import GENERATE, generate


class Canary:
    """A tiny prompt that is kept in the engine's cache. When it is gone, so is the rest."""

    def __init__(self, engine: Engine, info: ServerInfo) -> None:
        self._engine = engine
        self._body = generate([1] * ((info.page_size or 1) + 1)) | {"cache_salt": "stoker-canary"}
        self._rank = 0 if info.ranks > 1 else None
        self._load = RankLoad()

    async def is_cached(self) -> bool:
        """Asking also caches it again, as the most recently used entry."""
        self._load = await self._engine.load()
        return await self._engine.send(GENERATE, self._body, self._rank) > 0

    async def was_flushed(self) -> bool:
        """False if traffic may have evicted it: warming such a replica would only evict more."""
        before = self._load
        if await self.is_cached():
            return False
        after = await self._engine.load()
        computed = after.total_prefill_uncached_tokens - before.total_prefill_uncached_tokens
        in_use = max(load.num_used_tokens for load in (before, self._load, after))
        return computed < 0 or computed + in_use <= after.max_total_num_tokens / 2
