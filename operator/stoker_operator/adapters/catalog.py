"""What should be loaded. While Redis is away, the last reading and the resources hold."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from stoker.adapters.records import Adapter, Withdrawal
from stoker.adapters.store import SYNC_SECONDS, AdapterStore
from stoker.registry.store import UnavailableError
from stoker.runtime.redis import connect, disconnect

#: By then every router has read a withdrawal, and what it had sent has arrived.
NOTICE_SECONDS = 2.5 * SYNC_SECONDS
#: Long enough for the unload to show in the engine's list, which routers go by afterwards.
_WITHDRAWN_SECONDS = 20


class Catalog:
    """The declared adapters, those that once were, and their traffic."""

    def __init__(self, redis_url: str | None, namespace: str = "") -> None:
        self.declared: dict[str, Adapter] = {}
        self.retired: set[Withdrawal] = set()
        self.traffic: Mapping[str, float] = {}
        self._redis = connect(redis_url) if redis_url else None
        self.store = AdapterStore(self._redis) if self._redis else None
        self._namespace = namespace

    async def close(self) -> None:
        if self._redis:
            await disconnect(self._redis)

    async def refresh(self, resources: Mapping[str, Adapter] | None = None) -> None:
        """`resources` is all that the namespace declares, or None while that is not known."""
        if resources is not None:
            for adapter in list(self.declared.values()):
                if self._is_dropped(adapter, resources):
                    self.retired.add(self.declared.pop(adapter.name).withdrawal)
            self.declared |= resources
        with suppress(UnavailableError):
            await self.sync(resources)

    async def give_notice(self, withdrawals: list[Withdrawal]) -> None:
        """Returns once the routers have stopped sending these adapters' requests there."""
        if self.store and withdrawals:
            with suppress(UnavailableError):
                for withdrawal in withdrawals:
                    await self.store.withdraw(withdrawal, _WITHDRAWN_SECONDS)
                await asyncio.sleep(NOTICE_SECONDS)

    async def sync(self, resources: Mapping[str, Adapter] | None) -> None:
        """Write the resources to Redis, and read the rest. Raises if Redis is away."""
        if not (store := self.store):
            return
        stored = await store.declared()
        if resources is not None:
            for adapter in [each for each in stored.values() if self._is_dropped(each, resources)]:
                await store.retire(stored.pop(adapter.name).withdrawal)
            for name, adapter in resources.items():
                if name not in stored or (stored[name] != adapter and self._is_ours(stored[name])):
                    await store.declare(adapter)
        ours = {name: adapter for name, adapter in stored.items() if self._is_ours(adapter)}
        self.declared = ours | dict(resources or {})
        self.retired = {each for each in await store.withdrawn() if not each.worker}
        self.traffic = await store.traffic() if self.declared else {}

    def _is_ours(self, adapter: Adapter) -> bool:
        return not self._namespace or adapter.owner in ("", self._namespace)

    def _is_dropped(self, adapter: Adapter, resources: Mapping[str, Adapter]) -> bool:
        if (declared := resources.get(adapter.name)) is None:
            return adapter.owner == self._namespace
        return declared.path != adapter.path and self._is_ours(adapter)
