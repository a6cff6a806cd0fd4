"""From an HTTP request to a call: read it, find its model, key it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.prompts.blocks import Key
from stoker.wire.apis import RESPONSES, Api, Shape
from stoker.wire.body import Body
from stoker_router.fleet.fleet import Fleet
from stoker_router.fleet.pool import Pool
from stoker_router.http import headers
from stoker_router.http.errors import RouterError
from stoker_router.http.server import Request
from stoker_router.proxy.call import Call
from stoker_router.settings import Settings
from stoker_router.tenancy import rules
from stoker_router.tenancy.tenant import Tenant

T = TypeVar("T")
# Past any of these, a request could take milliseconds of the event loop, and goes to a thread.
_INLINE_BYTES = 128 * 1024
_INLINE_CONTAINERS = 512
_INLINE_BATCH = 64


class Intake:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._keep_credentials = not settings.has_keys
        self._threads = ThreadPoolExecutor(2, "keying")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def parse(self, raw: bytes) -> Body:
        try:
            if len(raw) <= _INLINE_BYTES:
                return Body.parse(raw)
            return await self._in_thread(Body.parse, raw)
        except StokerError as error:
            raise RouterError(400, "invalid_body", str(error)) from None

    async def call(self, api: Api, tenant: Tenant, request: Request, body: Body) -> Call:
        fields = body.fields
        pool, adapter = self._fleet.resolve(fields.get("model"), tenant.models)
        call = self._call(api, pool, tenant, request, api.path)
        call.adapter = adapter
        if api is RESPONSES and (previous := fields.get("previous_response_id")) is not None:
            call.pool, call.pinned = self._holder_of(previous, tenant, 400)
        if api.computes and (edits := self._edits(call, fields)):
            body.change(edits)
        await self.attach(call, body)
        return call

    async def attach(self, call: Call, body: Body) -> None:
        call.set_body(body)
        if call.pinned or not call.api.computes:
            return
        arguments = call.pool, call.api.shape, body.fields, call.adapter
        if (
            len(body.raw) > _INLINE_BYTES
            or body.containers > _INLINE_CONTAINERS
            or _is_big_batch(body.fields)
        ):
            call.key = await self._in_thread(_key, *arguments)
        else:
            call.key = _key(*arguments)

    def context_tokens(self, model: str | None, tenant: Tenant) -> int | None:
        pool, _ = self._fleet.resolve(model, tenant.models)
        return pool.identity.cards.get(pool.model, {}).get("max_model_len")

    def stored_response(self, tenant: Tenant, request: Request, name: str, action: str) -> Call:
        pool, replica = self._holder_of(name, tenant, 404)
        api = Api(f"{RESPONSES.path}/{{id}}{action}", Shape.RESPONSES, None, computes=False)
        call = self._call(api, pool, tenant, request, api.path.format(id=name))
        call.pinned = replica
        return call

    def _edits(self, call: Call, fields: dict[str, Any]) -> dict[str, Any]:
        tenant, engine = call.tenant, call.pool.identity.info
        edits: dict[str, Any] = {}
        if self._settings.keys_file or self._settings.isolate_tenants:
            rules.refuse_internal_fields(fields)
        if tenant.is_isolated or "cache_salt" in fields:
            edits |= rules.salt_edits(tenant, call.api, fields)
        if engine.enable_priority_scheduling or fields.get("priority") is not None:
            edits |= rules.priority_edits(tenant, call.api, fields, engine)
        if call.adapter and fields["model"] == call.adapter:
            # The engine lists an adapter under its bare name, but would run the base model for it.
            edits["model"] = f"{call.pool.model}:{call.adapter}"
        return edits

    def _call(self, api: Api, pool: Pool, tenant: Tenant, request: Request, path: str) -> Call:
        method = b"GET" if request.method == b"HEAD" else request.method
        passed = headers.for_engine(request.headers, self._keep_credentials)
        target = path.encode() + request.query
        call = Call(api, pool, tenant, request.arrived, method, target, passed)
        call.client_id = request.headers.get(b"x-request-id", b"")
        call.traceparent = request.headers.get(b"traceparent", b"")
        return call

    def _holder_of(self, response_id: Any, tenant: Tenant, status: int) -> tuple[Pool, str]:
        mark = rules.mark_in(response_id, tenant)
        for pool in self._fleet.pools.values():
            for name in pool.targets:
                if rules.replica_mark(name) == mark:
                    return self._fleet.resolve(pool.model, tenant.models)[0], name
        message = "no such response: this tenant did not make it, or its replica has gone"
        raise RouterError(status, "response_not_found", message)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _is_big_batch(fields: dict[str, Any]) -> bool:
    batch = fields.get("prompt") or fields.get("text") or fields.get("input")
    return type(batch) is list and len(batch) > _INLINE_BATCH and type(batch[0]) is str


def _key(pool: Pool, shape: Shape, fields: dict[str, Any], adapter: str) -> Key | None:
    keyer = pool.keyer
    try:
        key = keyer.key(shape, fields, pool.model, adapter)
    except Exception:
        # The engine decides what is valid. The error may quote the prompt, so it is only counted.
        pool.keys_counted("none").inc()
        return None
    pool.keys_counted("tokens" if keyer.is_exact(shape) else "text").inc()
    return key
