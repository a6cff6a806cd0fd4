"""Play scripts on running routers, in real time."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import cycle
from time import monotonic

import orjson

from stoker_bench import replay
from stoker_bench.agents.figures import Log
from stoker_bench.agents.scripts import Script, Turn
from stoker_bench.workloads.base import Request, Words

#: A turn fails when its first token takes longer.
_PATIENCE_SECONDS = 120


async def play(
    urls: Sequence[str],
    model: str,
    words: Words,
    scripts: Sequence[Script],
    chats: Iterable[Script] = (),
    at_least: float = 0,
) -> Log:
    """Routers take turns, as behind a Service."""
    log, routers, over = Log(scripts, at_least), cycle(urls), asyncio.Event()
    began = monotonic()

    async def goes_on_after(seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(over.wait(), seconds)
        return not over.is_set()

    async def speak(script: Script, since: float) -> None:
        for turn in script.turns:
            request = _request(turn, script.tenant, words)
            body = orjson.dumps(request.body(model))
            if not await goes_on_after(since + turn.pause - monotonic()):
                return
            outcome = await replay.send(
                session, next(routers), request, body, monotonic(), _PATIENCE_SECONDS
            )
            since = monotonic()
            log.add(script.kind, outcome, since - began)

    async def start_chats() -> None:
        for chat in chats:
            if not await goes_on_after(began + chat.turns[0].pause - monotonic()):
                return
            group.create_task(speak(chat, began))

    async with replay.client_session() as session, asyncio.TaskGroup() as group:
        group.create_task(start_chats())
        await asyncio.gather(asyncio.sleep(at_least), *(speak(each, began) for each in scripts))
        over.set()
    return log


def _request(turn: Turn, tenant: str, words: Words) -> Request:
    messages = [{"role": role, "content": words.text(*spans)} for role, spans in turn.messages]
    return Request(0, lambda: {"messages": messages}, turn.answer, tenant=tenant)
