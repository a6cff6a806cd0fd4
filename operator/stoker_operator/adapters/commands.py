"""`stoker adapter`: the operator's plan, carried out once on engines that are given by URL."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from stoker.adapters.records import Adapter, Withdrawal, check
from stoker.engine.client import EngineClient
from stoker.engine.upstream import UpstreamError
from stoker.errors import StokerError
from stoker.runtime.settings import check_keys, check_worker_url, worker_names
from stoker.wire.reports import ServerInfo
from stoker_operator.adapters.keeper import Keeper, Placement
from stoker_operator.warming.target import Target

_ANSWER_SECONDS = 10
Running = list[tuple[Target, ServerInfo]]


class Access(NamedTuple):
    """How to reach the engines and Redis."""

    worker_urls: Sequence[str]
    redis_url: str | None = None
    api_key: str | None = None
    admin_api_key: str | None = None


class Listing(NamedTuple):
    """One adapter, declared or only loaded."""

    name: str
    model: str
    source: str
    #: By `resource`, `command` or `hand`.
    declared_by: str
    open_requests: float
    workers: list[str]


async def load(access: Access, adapter: Adapter) -> Placement:
    """Without a model, the adapter is for the only one that has slots."""
    check(adapter)
    async with _fleet(access) as (keeper, running):
        models = sorted({engine.info.served_model_name for engine in keeper.engines.values()})
        if not models:
            raise StokerError("no worker has slots for adapters; start SGLang with --enable-lora")
        if adapter.model not in models and (adapter.model or len(models) > 1):
            raise StokerError(f"give --model as one of those with slots: {', '.join(models)}")
        adapter, catalog = replace(adapter, model=adapter.model or models[0]), keeper.catalog
        _refuse_if_owned(known := catalog.declared.get(adapter.name))
        sources = {path for _, path, _ in _resident(keeper, adapter.name)} - {
            each.path for each in catalog.retired if each.name == adapter.name
        }
        if other := (sources | {(known or adapter).path}) - {adapter.path}:
            raise StokerError(f"{adapter.name} comes from {min(other)}; unload it first")
        catalog.declared[adapter.name] = adapter
        await _settle(keeper, running)
        placement = keeper.placement_of(adapter)
        if placement.engines and catalog.store:
            await catalog.store.declare(adapter)
        return placement


async def unload(access: Access, name: str) -> list[str]:
    """Returns the workers that still have it."""
    async with _fleet(access) as (keeper, running):
        catalog = keeper.catalog
        _refuse_if_owned(known := catalog.declared.pop(name, None))
        paths = {path for _, path, _ in _resident(keeper, name)}
        if not (paths := paths | ({known.path} if known else set())):
            raise StokerError(f"no adapter {name[:200]!a} is declared or loaded")
        for path in paths:
            catalog.retired.add(Withdrawal(name, path))
            if catalog.store:
                await catalog.store.retire(Withdrawal(name, path))
        await _settle(keeper, running)
        return [worker for worker, _, _ in _resident(keeper, name)]


async def listings(access: Access) -> list[Listing]:
    async with _fleet(access) as (keeper, _):
        catalog = keeper.catalog
        found = {
            (name, adapter.path, adapter.model): Listing(
                name,
                adapter.model,
                adapter.source,
                "resource" if adapter.owner else "command",
                catalog.traffic.get(name, 0.0),
                [],
            )
            for name, adapter in catalog.declared.items()
        }
        for name in {name for engine in keeper.engines.values() for name in engine.loaded or ()}:
            for worker, path, model in _resident(keeper, name):
                by_hand = Listing(name, model, path, "hand", catalog.traffic.get(name, 0.0), [])
                found.setdefault((name, path, model), by_hand).workers.append(worker)
        return sorted(found.values())


@asynccontextmanager
async def _fleet(access: Access) -> AsyncIterator[tuple[Keeper, Running]]:
    """Every worker must answer, and so must Redis: a plan for a part of the fleet is wrong."""
    check_keys(access.api_key, access.admin_api_key)
    if not access.worker_urls:
        raise StokerError("no workers: give --worker-urls")
    for url in access.worker_urls:
        check_worker_url(url)
    running = [await _ask(url, access.api_key) for url in worker_names(access.worker_urls)]
    async with Keeper(access.redis_url, access.api_key, access.admin_api_key) as keeper:
        await keeper.catalog.sync(None)
        await keeper.observe(running)
        yield keeper, running


async def _ask(url: str, api_key: str | None) -> tuple[Target, ServerInfo]:
    client = EngineClient(url, api_key)
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return Target(url, url), await client.server_info()
    except (UpstreamError, TimeoutError) as error:
        raise StokerError(f"worker {url} {str(error) or 'does not answer'}") from None
    finally:
        client.disconnect()


async def _settle(keeper: Keeper, running: Running) -> None:
    while True:
        await keeper.step(running)
        if keeper.is_settled:
            return
        await keeper.wait_for_next_round()


def _resident(keeper: Keeper, name: str) -> list[tuple[str, str, str]]:
    """The worker, the path and the model of each copy."""
    return [
        (worker, engine.loaded[name], engine.info.served_model_name)
        for worker, engine in keeper.engines.items()
        if engine.loaded and name in engine.loaded
    ]


def _refuse_if_owned(adapter: Adapter | None) -> None:
    if adapter and adapter.owner:
        raise StokerError(f"{adapter.name} is a ModelAdapter in {adapter.owner}; change it there")
