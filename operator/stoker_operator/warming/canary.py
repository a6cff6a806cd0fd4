"""Notice a flush or a restart, by a short prompt that only warming uses."""

from stoker.wire.reports import RankLoad, ServerInfo
from stoker_operator.warming.engine import Engine, takes_prefixes
from stoker_operator.warming.items import GENERATE, generate

# Hybrid and Mamba models cache only at multiples of a size that the engine does not report. It is
# 64 for most, and 256 for Nemotron-H, Falcon-H1 and Granite.
_CHECKPOINT_SIZES = (64, 128, 256, 512)


class Canary:
    """The shortest prompt that the engine caches. When it is gone, so is the rest."""

    def __init__(self, engine: Engine, info: ServerInfo) -> None:
        #: Its tokens. A cache hit may fall short of a cached prompt by one less than this.
        #: None until it has been planted, and for an engine that caches nothing.
        self.length: int | None = None
        self._engine = engine
        page = info.page_size or 1
        sizes = [page, *(size for size in _CHECKPOINT_SIZES if size > page)]
        caches = takes_prefixes(info) and not info.disable_radix_cache
        # EAGLE caches pairs of tokens, so it takes one token more to fill a page.
        self._lengths = [size + 1 for size in sizes] if caches else []
        self._rank = 0 if info.ranks > 1 else None
        self._load = RankLoad()

    async def plant(self) -> bool:
        """Find its length. True if it was there already, so that the cache has not been lost."""
        self._load = await self._engine.load()
        for length in self._lengths:
            was_cached = await self._is_cached(length)
            if was_cached or await self._is_cached(length):
                self.length = length
                return was_cached
        return False

    async def was_flushed(self) -> bool:
        """False if traffic may have evicted it: warming such a replica would only evict more."""
        if self.length is None:
            return False
        before, self._load = self._load, await self._engine.load()
        if await self._is_cached(self.length):
            return False
        after = await self._engine.load()
        computed = after.total_prefill_uncached_tokens - before.total_prefill_uncached_tokens
        in_use = max(load.num_used_tokens for load in (before, self._load, after))
        return computed < 0 or computed + in_use <= after.max_total_num_tokens / 2

    async def _is_cached(self, length: int) -> bool:
        """Either way, it is cached afterwards as the most recently used entry.

        The engine always computes a prompt's last token, and some models can resume only from
        where an earlier prompt ended. So the question is one token longer than the canary.
        """
        if not (is_cached := await self._send(length + 1) > 0):
            await self._send(length)
        return is_cached

    async def _send(self, length: int) -> int:
        body = generate([1] * length) | {"cache_salt": "stoker-canary"}
        return await self._engine.send(GENERATE, body, self._rank)
