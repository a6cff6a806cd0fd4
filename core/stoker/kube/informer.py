"""A copy of a collection: list it, watch it for a while, and list it again."""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from stoker.kube.api import Kube, KubeError

log = logging.getLogger(__name__)
T = TypeVar("T")

#: Nothing that a lost or silent watch misses stays unknown for longer.
RELIST_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 8


class _Meta(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct):
    metadata: _Meta
    items: list[msgspec.Raw] = []


class _Status(msgspec.Struct):
    code: int = 0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Informer(Generic[T]):
    """The objects of one collection, by name. While the API server is away, they stay as is."""

    def __init__(
        self, kube: Kube, path: str, selector: str, read: Callable[[msgspec.Raw], T]
    ) -> None:
        self.items: dict[str, T] = {}
        self.listed = asyncio.Event()
        self.on_change: Callable[[], object] = lambda: None
        self._kube = kube
        self._path = path
        self._query = {"labelSelector": selector} if selector else {}
        self._read = read

    async def follow(self) -> None:
        problem, pause = None, 1.0
        while True:
            try:
                await self._watch(await self._list())
                problem, pause = None, 1.0
            except (KubeError, msgspec.DecodeError) as error:
                if str(error) != problem:
                    log.warning("watching %s: %s", self._path, problem := str(error))
                asked = error.retry_after if isinstance(error, KubeError) else 0
                await asyncio.sleep(asked + pause * random.uniform(0.5, 1))
                pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(0.2)  # a proxy may end every watch at once

    async def _list(self) -> str:
        items: dict[str, T] = {}
        next_page = ""
        while True:
            query = self._query | {"limit": "200", "continue": next_page}
            body = await self._kube.call("GET", self._path, query=query)
            page = msgspec.json.decode(body, type=_Object)
            items |= {_name_of(raw): self._read(raw) for raw in page.items}
            if not (next_page := page.metadata.next_page):
                break
        self.items = items
        self.listed.set()
        self.on_change()
        return page.metadata.resource_version

    async def _watch(self, version: str) -> None:
        query = self._query | {"resourceVersion": version}
        failure = None
        async for line in self._kube.watch(self._path, query, RELIST_SECONDS):
            event = msgspec.json.decode(line, type=_Event)
            # An error, such as 410 for a version that is too old, is the stream's last event.
            if failure is not None:
                continue
            if event.type == "ERROR":
                failure = msgspec.json.decode(event.object, type=_Status).code
            elif event.type == "DELETED":
                self.items.pop(_name_of(event.object), None)
            else:
                self.items[_name_of(event.object)] = self._read(event.object)
            self.on_change()
        if failure is not None and failure != 410:
            raise KubeError(failure, f"the API server ended the watch with {failure}")


def _name_of(raw: msgspec.Raw) -> str:
    return msgspec.json.decode(raw, type=_Object).metadata.name
