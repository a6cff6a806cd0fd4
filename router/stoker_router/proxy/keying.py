"""Parse and key request bodies. Large ones go to a thread, so that streams keep flowing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.prompts.blocks import Key
from stoker.wire.body import Body
from stoker_router.fleet.rendering import Rendering
from stoker_router.http.errors import RouterError
from stoker_router.proxy.call import Call

T = TypeVar("T")
# Past any of these, a request could take milliseconds of the event loop.
_INLINE_BYTES = 128 * 1024
_INLINE_CONTAINERS = 512
_INLINE_BATCH = 64


class Keying:
    """Does the CPU-bound part of a request."""

    def __init__(self) -> None:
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

    async def attach(self, call: Call, body: Body) -> None:
        """Give a call its body, and its key in each of its model's renderings."""
        call.set_body(body)
        if call.pinned or not call.api.computes:
            return
        is_large = (
            len(body.raw) > _INLINE_BYTES
            or body.containers > _INLINE_CONTAINERS
            or _is_big_batch(body.fields)
        )
        keys = {}
        for rendering in call.model.renderings:
            arguments = call, rendering, body.fields
            if key := await self._in_thread(_key, *arguments) if is_large else _key(*arguments):
                keys[rendering.name] = key
        call.key = next(iter(keys.values()), None)
        call.other_keys = keys if len(keys) > 1 else None

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _is_big_batch(fields: dict[str, Any]) -> bool:
    batch = fields.get("prompt") or fields.get("text") or fields.get("input")
    return type(batch) is list and len(batch) > _INLINE_BATCH and type(batch[0]) is str


def _key(call: Call, rendering: Rendering, fields: dict[str, Any]) -> Key | None:
    model, keyer, shape = call.model, rendering.keyer, call.api.shape
    try:
        key = keyer.key(shape, fields, model.name, call.adapter)
    except Exception:
        # The engine decides what is valid. The error may quote the prompt, so it is only counted.
        model.keys_counted("none").inc()
        return None
    model.keys_counted("tokens" if keyer.is_exact(shape) else "text").inc()
    return key
