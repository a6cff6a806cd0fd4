"""What a call does when its declared model cannot take it: wait for a replica, or fall back."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from stoker.scheduling.bookings import Lease
from stoker.scheduling.demand import Cause, Refusal
from stoker.wire.apis import Shape
from stoker_router.fleet.fleet import Fleet
from stoker_router.fleet.model import Model
from stoker_router.http.errors import RouterError
from stoker_router.metrics import Metrics
from stoker_router.proxy.call import Call, served_name
from stoker_router.proxy.keying import Keying
from stoker_router.settings import Settings

#: A pod takes far longer than this to start, and thousands of requests may be looking.
_LOOK_SECONDS = 0.25


class Detours:
    """Holds the calls of models that have no replica, and finds calls a fallback."""

    def __init__(self, settings: Settings, fleet: Fleet, keying: Keying, metrics: Metrics) -> None:
        self._fleet = fleet
        self._keying = keying
        self._metrics = metrics
        self._spare_bytes = settings.max_queue_size
        self._look_seconds = min(settings.health_check_interval_secs, _LOOK_SECONDS)

    async def wait_for_replica(self, call: Call) -> None:
        """Returns when its model or a fallback has one, and at once if it is not to wait."""
        model = call.model
        if call.pinned or not model.wait_seconds or any(self._fallbacks(call)):
            return
        if (size := call.waiting_bytes) > self._spare_bytes:
            call.tenant.metrics.requests("shed").inc()
            problem = f"{model.name} has no replica yet, and too many requests wait for one"
            raise RouterError.refusing(Refusal(Cause.QUEUE_FULL, problem, retry_after=30))
        self._spare_bytes -= size
        model.demand.waking += 1
        try:
            while not (model.pool.serving or any(self._fallbacks(call))):
                if monotonic() - call.arrived > model.wait_seconds:
                    problem = f"no replica of {model.name} started within {model.wait_seconds:g} s"
                    raise RouterError.refusing(Refusal(Cause.NO_REPLICA, problem))
                await asyncio.sleep(self._look_seconds)
        finally:
            self._spare_bytes += size
            model.demand.waking -= 1
        self._metrics.wake_wait.labels(model.name).observe(monotonic() - call.arrived)
        if call.body and not call.key:  # only a replica says which tokenizer it needs
            await self._keying.attach(call, call.body)

    async def fall_back(
        self, call: Call, acquire: Callable[[Call], Awaitable[Lease | Refusal]]
    ) -> tuple[Call, Lease] | None:
        """The call as it is for the first fallback that takes it, with its lease there."""
        for model, adapter in self._fallbacks(call):
            assert call.body
            body, spare = replace(call.body), replace(call, model=model, adapter=adapter, pools=())
            body.change({"model": served_name(model, adapter)})
            model.demand.was_asked = True
            await self._keying.attach(spare, body)
            if isinstance(lease := await acquire(spare), Lease):
                self._metrics.fallbacks.labels(call.model.name, model.name).inc()
                return spare, lease
        return None

    def _fallbacks(self, call: Call) -> Iterator[tuple[Model, str]]:
        """Those that its tenant may use, and that have a replica.

        No other model has its adapter, its stored response, or the start of its answer.
        """
        declared, body = call.model.declared, call.body
        is_bound = call.adapter or call.pinned or call.is_continuation or call.has_fallen_back
        if not (declared and body) or is_bound or body.fields.get("lora_path"):
            return
        for name in declared.fallback:
            with suppress(RouterError):
                model, adapter = self._fleet.resolve(name, call.tenant.models)
                is_usable = not adapter or _runs_adapter(call, adapter, self._fleet)
                if model.pool.serving and model is not call.model and is_usable:
                    yield model, adapter


def _runs_adapter(call: Call, adapter: str, fleet: Fleet) -> bool:
    """These two routes would run the base model for `MODEL:ADAPTER`."""
    reads_it = call.api.shape not in (Shape.GENERATE, Shape.RESPONSES)
    return reads_it and call.tenant.may_use(adapter) and adapter not in fleet.retired_adapters
