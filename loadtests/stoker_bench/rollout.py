"""Replace every replica in turn under live conversations, and count the histories that are lost."""

import asyncio
import gc
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import aiohttp
import orjson
import uvloop
from aiohttp.http_exceptions import BadHttpMessage

from stoker.errors import StokerError
from stoker_bench.fleet import replica_config
from stoker_bench.model import MODEL
from stoker_bench.replay import client_session, send
from stoker_bench.results import Outcome, percentile
from stoker_bench.routers import HTTP_PEERS, Contender, RunningRouter, start_routers
from stoker_bench.scenario import Setup, load_keyer, load_words
from stoker_bench.tables import Table
from stoker_bench.workloads.base import Request, Span, Words
from stoker_sim.profiles import PROFILES
from stoker_sim.server import SimulatedReplica

CONTENDERS = {
    "stoker": Contender("stoker"),
    "no-handoff": Contender("stoker", flags="--disable-handoff"),
    **{peer: Contender(peer, flags="--policy cache_aware") for peer in HTTP_PEERS},
}
_COLUMNS = (
    "router", "routers", "histories lost for each conversation", "p95 ms before", "p95 ms during",
    "failed", "rollout s",
)  # fmt: skip
_CONVERSATIONS_EACH = 20
#: In tokens. A conversation that grows past the longest ends, and a new one takes its place.
_SYSTEM, _SHORTEST, _LONGEST, _QUESTION, _ANSWER = 500, 3000, 15_000, 150, 50
#: In seconds: between turns; to start them all; of steady state; to load a new replica.
_PAUSES, _FILL_SECONDS, _STEADY_SECONDS, _LOAD_SECONDS = (2.0, 6.0), 10, 15, 3
_PATIENCE = 120


class _Turn(NamedTuple):
    sent_at: float
    #: The tokens of the turn before; 0 for the first.
    history: int
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class _Fleet:
    session: aiohttp.ClientSession
    contender: Contender
    routers: Sequence[RunningRouter]
    replicas: Sequence[SimulatedReplica]


def measure_rollout(
    setup: Setup, names: Sequence[str], routers: Sequence[int], on_step: Callable[[], object]
) -> Table:
    """`on_step` is called for each replica that has been replaced."""
    keyer, words = load_keyer(setup.tokenizer, setup.chat_template), load_words(setup.tokenizer)
    hardware = PROFILES[setup.hardware]
    hardware = replace(hardware, cache_tokens=setup.cache_tokens or hardware.cache_tokens)
    config = replica_config(setup.tokenizer, setup.chat_template, hardware, kv_events=False)
    size, rows = setup.size, []
    # The peers first try gRPC on a new worker, which its HTTP server would log as an error.
    logging.getLogger("aiohttp.server").addFilter(_is_no_bad_request)
    gc.freeze()
    try:
        for number in routers:
            for name in names:
                replicas = [SimulatedReplica(config, keyer) for _ in range(size.replicas)]
                run = _run(replicas, CONTENDERS[name], number, words, size.seed, on_step)
                rows.append([name, str(number), *uvloop.run(run)])
    finally:
        gc.unfreeze()
    users = size.replicas * _CONVERSATIONS_EACH
    title = f"{users} conversations on {size.replicas} simulated replicas"
    return Table(title, list(_COLUMNS), rows)


def _is_no_bad_request(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))


async def _run(
    replicas: Sequence[SimulatedReplica],
    contender: Contender,
    routers: int,
    words: Words,
    seed: int,
    on_step: Callable[[], object],
) -> list[str]:
    users = len(replicas) * _CONVERSATIONS_EACH
    async with AsyncExitStack() as stack:
        for replica in replicas:
            await replica.start()
            stack.push_async_callback(replica.stop)
        starting = start_routers(contender, [replica.url for replica in replicas], routers)
        running = await asyncio.to_thread(stack.enter_context, starting)
        session = await stack.enter_async_context(client_session())
        fleet, is_over = _Fleet(session, contender, running, replicas), asyncio.Event()
        chances = (random.Random(f"{seed} {user}") for user in range(users))
        talking = asyncio.gather(*(_talk(fleet, words, each, is_over) for each in chances))
        try:
            await asyncio.sleep(_FILL_SECONDS + _STEADY_SECONDS)
            began = monotonic()
            for replica in replicas:
                await _replace(fleet, replica)
                on_step()
            ended = monotonic()
            await asyncio.sleep(_PAUSES[1])  # the last replica's conversations have their next turn
        finally:
            is_over.set()
            turns = [turn for user in await talking for turn in user]
    return _figures(turns, users, began, ended)


def _figures(turns: Sequence[_Turn], users: int, began: float, ended: float) -> list[str]:
    """A history is lost when a follow-up finds less than half of it cached."""
    follow_ups = [turn for turn in turns if turn.history]
    before = [turn for turn in follow_ups if began - _STEADY_SECONDS <= turn.sent_at < began]
    during = [turn for turn in follow_ups if turn.sent_at >= began]
    lost = sum(2 * (turn.outcome.cached or 0) < turn.history for turn in during)
    times = ([1000 * turn.outcome.first_token for turn in phase] for phase in (before, during))
    return [
        f"{lost / users:.2f}",
        *(f"{percentile(phase, 0.95):.0f}" if phase else "-" for phase in times),
        str(sum(turn.outcome.failed for turn in turns)),
        f"{ended - began:.0f}",
    ]


async def _talk(
    fleet: _Fleet,
    words: Words,
    chance: random.Random,
    is_over: asyncio.Event,
) -> list[_Turn]:
    """One user, whose every turn goes to any router."""

    def message(role: str, tokens: int) -> dict[str, str]:
        span = Span(chance.randrange(2**30), tokens, unique=True)
        return {"role": role, "content": words.text(span)}

    system = {"role": "system", "content": words.text(Span(0, _SYSTEM))}
    messages, history = [system, message("user", chance.randrange(_SHORTEST, _LONGEST))], 0
    turns = []
    await asyncio.sleep(chance.uniform(0, _FILL_SECONDS))
    while not is_over.is_set():
        request = Request(0, partial(dict, messages=messages), _ANSWER)
        body, url = orjson.dumps(request.body(MODEL)), chance.choice(fleet.routers).url
        outcome = await send(fleet.session, url, request, body, now := monotonic(), _PATIENCE)
        turns.append(_Turn(now, history, outcome))
        history = outcome.prompt
        messages += [message("assistant", _ANSWER), message("user", _QUESTION)]
        if history > _LONGEST:
            messages, history = [system, message("user", _SHORTEST)], 0
        await asyncio.sleep(chance.uniform(*_PAUSES))
    return turns


async def _replace(fleet: _Fleet, replica: SimulatedReplica) -> None:
    """As a StatefulSet does: each ends before its replacement starts, and the next waits."""
    take_out, bring_back = (_remove, _add) if fleet.contender.is_peer else (_drain, _await_return)
    await take_out(fleet, replica.url)
    while replica.generations:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await replica.stop()
    await asyncio.sleep(_LOAD_SECONDS)
    await replica.start()
    await bring_back(fleet, replica.url)


async def _drain(fleet: _Fleet, worker: str) -> None:
    url = f"{fleet.routers[0].admin_url}/drain?worker={worker}"

    async def is_drained() -> bool:
        return bool((await _call(fleet, "GET", url))["state"] == "drained")

    await _call(fleet, "PUT", url)
    await _until(is_drained, f"{worker} was not drained")


async def _await_return(fleet: _Fleet, worker: str) -> None:
    async def serves(router: RunningRouter) -> bool:
        (model,) = (await _call(fleet, "GET", f"{router.admin_url}/status.json"))["models"]
        return any(r["name"] == worker and r["state"] == "is serving" for r in model["replicas"])

    for router in fleet.routers:
        await _until(partial(serves, router), f"{worker} did not come back")


async def _remove(fleet: _Fleet, worker: str) -> None:
    async def is_gone(router: RunningRouter) -> bool:
        return await _listed(fleet, router, worker) is None

    for router in fleet.routers:
        if listed := await _listed(fleet, router, worker):
            await _call(fleet, "DELETE", f"{router.url}/workers/{listed['id']}")
    for router in fleet.routers:
        await _until(partial(is_gone, router), f"{worker} was not removed")


async def _add(fleet: _Fleet, worker: str) -> None:
    async def serves(router: RunningRouter) -> bool:
        return bool((await _listed(fleet, router, worker) or {}).get("is_healthy"))

    for router in fleet.routers:
        await _call(fleet, "POST", f"{router.url}/workers", {"url": worker})
    for router in fleet.routers:
        await _until(partial(serves, router), f"{worker} did not come back")


async def _listed(fleet: _Fleet, router: RunningRouter, worker: str) -> Any:
    workers = (await _call(fleet, "GET", f"{router.url}/workers"))["workers"]
    return next((each for each in workers if each["url"] == worker), None)


async def _call(fleet: _Fleet, method: str, url: str, body: object = None) -> Any:
    async with fleet.session.request(method, url, json=body) as answer:
        if not answer.ok:
            raise StokerError(
                f"{fleet.contender.family} answered {answer.status} to {method} {url}"
            )
        return await answer.json()


async def _until(condition: Callable[[], Awaitable[bool]], problem: str) -> None:
    deadline = monotonic() + 2 * _PATIENCE
    while not await condition():
        if monotonic() > deadline:
            raise StokerError(problem)
        await asyncio.sleep(0.2)
