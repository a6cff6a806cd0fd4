"""From an HTTP request to a call: read it, find its model, key it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.prompts.blocks import Key
from stoker.wire.apis import RESPONSES, Api, Shape
from stoker.wire.body import Body
from stoker_router import headers
from stoker_router.call import Call, mark_in, replica_mark
from stoker_router.errors import RouterError
from stoker_router.fleet import Fleet
from stoker_router.front import Request
from stoker_router.pool import Pool
from stoker_router.settings import Settings

T = TypeVar("T")
# Past any of these, a request could take milliseconds of the event loop, and goes to a thread.
_INLINE_BYTES = 128 * 1024
_INLINE_CONTAINERS = 512
_INLINE_BATCH = 64


class Intake:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._keep_credentials = not (settings.api_key or settings.client_key)
        self._threads = ThreadPoolExecutor(2, "keying")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def parse(self, request: Request) -> Body:
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise RouterError(415, "compressed_body", "send the request body uncompressed")
        try:
            if len(request.body) <= _INLINE_BYTES:
                return Body.parse(request.body)
            return await self._in_thread(Body.parse, request.body)
        except StokerError as error:
            raise RouterError(400, "invalid_body", str(error)) from None

    async def call(self, api: Api, request: Request, body: Body) -> Call:
        fields = body.fields
        pool, adapter = self._fleet.resolve(fields.get("model"))
        call = self._call(api, pool, request, api.path)
        call.set_body(body)
        call.adapter = adapter
        if api is RESPONSES and (previous := fields.get("previous_response_id")) is not None:
            call.pool, call.pinned = self._holder_of(previous, 400)
        elif not api.computes:
            pass
        elif (
            len(body.raw) > _INLINE_BYTES
            or body.containers > _INLINE_CONTAINERS
            or _is_big_batch(fields)
        ):
            call.key = await self._in_thread(_key, pool, api.shape, fields, adapter)
        else:
            call.key = _key(pool, api.shape, fields, adapter)
        return call

    def context_tokens(self, model: str | None) -> int | None:
        pool, _ = self._fleet.resolve(model)
        return pool.identity.cards.get(pool.model, {}).get("max_model_len")

    def stored_response(self, request: Request, response_id: str, action: str) -> Call:
        pool, replica = self._holder_of(response_id, 404)
        api = Api(f"{RESPONSES.path}/{{id}}{action}", Shape.RESPONSES, None, computes=False)
        call = self._call(api, pool, request, api.path.format(id=response_id))
        call.pinned = replica
        return call

    def _call(self, api: Api, pool: Pool, request: Request, path: str) -> Call:
        method = b"GET" if request.method == b"HEAD" else request.method
        passed = headers.for_engine(request.headers, self._keep_credentials)
        call = Call(api, pool, request.arrived, method, path.encode() + request.query, passed)
        call.client_id = request.headers.get(b"x-request-id", b"")
        call.traceparent = request.headers.get(b"traceparent", b"")
        return call

    def _holder_of(self, response_id: Any, status: int) -> tuple[Pool, str]:
        mark = mark_in(response_id)
        for pool in self._fleet.pools.values():
            for name in pool.targets:
                if replica_mark(name) == mark:
                    return pool, name
        message = "no replica holds that response: it was not made here, or its replica has gone"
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
