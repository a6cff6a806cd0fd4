"""From an HTTP request to a call: read it, find its model, key it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

from aiohttp import web

from stoker.errors import StokerError
from stoker.prompts.blocks import Key
from stoker.wire.apis import RESPONSES, Api, Shape
from stoker.wire.body import Body
from stoker_router import headers
from stoker_router.call import Call, mark_in, replica_mark
from stoker_router.errors import RouterError
from stoker_router.fleet import Fleet
from stoker_router.pool import Pool
from stoker_router.settings import Settings

T = TypeVar("T")
# Past either of these, a request could take milliseconds of the event loop, and goes to a thread.
_INLINE_BYTES = 128 * 1024
_INLINE_ITEMS = 128
_LIST_FIELDS = ("messages", "input", "prompt", "text", "tools")
_RENDERED = (Shape.CHAT, Shape.MESSAGES, Shape.RESPONSES)


class Intake:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._keep_credentials = not (settings.api_key or settings.client_key)
        self._threads = ThreadPoolExecutor(2, "keying")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def inference(self, api: Api, request: web.Request) -> Call:
        arrived = monotonic()
        body = await self.read_body(request)
        return await self.call(api, request, body, arrived)

    async def read_body(self, request: web.Request) -> Body:
        limit = self._settings.max_payload_size
        try:
            if (request.content_length or 0) > limit:
                raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
            raw = await request.read()
            if len(raw) <= _INLINE_BYTES:
                return Body.parse(raw)
            return await self._in_thread(Body.parse, raw)
        except web.HTTPRequestEntityTooLarge:
            message = f"the request body is larger than the limit of {limit} bytes"
            raise RouterError(413, "body_too_large", message) from None
        except web.RequestPayloadError:
            raise RouterError(400, "invalid_body", "the request body cannot be decoded") from None
        except StokerError as error:
            raise RouterError(400, "invalid_body", str(error)) from None

    async def call(self, api: Api, request: web.Request, body: Body, arrived: float) -> Call:
        fields = body.fields
        pool, adapter = self._fleet.resolve(fields.get("model"))
        call = self._call(api, pool, request, api.path, arrived)
        call.body = body
        if api is RESPONSES and (previous := fields.get("previous_response_id")) is not None:
            call.pool, call.pinned = self._holder_of(previous, 400)
        elif api.computes:
            long_list = any(
                isinstance(items := fields.get(name), list) and len(items) > _INLINE_ITEMS
                for name in _LIST_FIELDS
            )
            if long_list or len(body.raw) > _INLINE_BYTES:
                call.key = await self._in_thread(_key, pool, api.shape, fields, adapter)
            else:
                call.key = _key(pool, api.shape, fields, adapter)
        return call

    def stored_response(self, request: web.Request, action: str) -> Call:
        response_id = request.match_info["id"]
        pool, replica = self._holder_of(response_id, 404)
        api = Api(f"{RESPONSES.path}/{{id}}{action}", Shape.RESPONSES, None, computes=False)
        call = self._call(api, pool, request, api.path.format(id=response_id), monotonic())
        call.pinned = replica
        return call

    def _call(self, api: Api, pool: Pool, request: web.Request, path: str, arrived: float) -> Call:
        _, mark, query = request.raw_path.partition("?")
        target = f"{path}{mark}{query}".encode(errors="surrogateescape")
        passed = headers.for_engine(request.raw_headers, self._keep_credentials)
        return Call(api, pool, arrived, request.method.encode(), target, passed)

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


def _key(pool: Pool, shape: Shape, fields: dict[str, Any], adapter: str) -> Key | None:
    keyer = pool.keyer
    try:
        key = keyer.key(shape, fields, pool.model, adapter)
    except Exception:
        # The engine decides what is valid. The error may quote the prompt, so it is only counted.
        pool.keys_counted("none").inc()
        return None
    exact = keyer.encoder.has_tokenizer and (keyer.has_template or shape not in _RENDERED)
    pool.keys_counted("tokens" if exact else "text").inc()
    return key
