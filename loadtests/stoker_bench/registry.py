"""What the size of the registry costs a router."""

import asyncio
import json
import statistics
import urllib.error
from collections.abc import Callable, Sequence
from time import perf_counter

from stoker.prompts.loading import find_tokenizer
from stoker.registry.records import FORMAT, Record, Version
from stoker.registry.service import Registry
from stoker.schemas.modes import Kind
from stoker.schemas.text import digest_of, spell
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import MODEL
from stoker_bench.processes import open_local
from stoker_bench.redis_server import RedisServer
from stoker_bench.routers import Contender, start_routers
from stoker_bench.tables import Table
from stoker_sim.server import ReplicaConfig

_REPEATS = 3
_TOO_DEEP = b'{"items":' * 100 + b"{}" + b"}" * 100
_TOO_LARGE = json.dumps({"description": "x" * 2**21}).encode()


def schema_text(number: int) -> str:
    """Ten described properties: about 1 kB."""
    field = {"type": "string", "maxLength": 80, "description": "What the document says of it."}
    properties = {f"field_{number}_{at}": field for at in range(10)}
    return spell({"type": "object", "properties": properties, "required": list(properties)})


def measure_registry(counts: Sequence[int], tokenizer: str, on_step: Callable[[], object]) -> Table:
    rows = []
    with simulated_fleet([ReplicaConfig(MODEL, str(find_tokenizer(tokenizer)))]) as workers:
        for count in counts:
            with RedisServer() as redis:
                asyncio.run(_fill(redis.url, count))
                contender = Contender("stoker", flags=f"--redis-url {redis.url}")
                runs = [_start(contender, workers) for _ in range(_REPEATS)]
            ready, *others = map(statistics.median, zip(*runs, strict=True))
            rows.append([f"{count:,}", f"{ready:.2f}", *(f"{figure:.0f}" for figure in others)])
            on_step()
    columns = ["schemas", "ready s", "RSS MiB", "first 422 ms", "next 422 ms", "413 ms"]
    return Table(f"A router's start, and its refusals; the median of {_REPEATS}", columns, rows)


async def _fill(url: str, count: int) -> None:
    async def records() -> dict[str, Record]:
        texts = enumerate(map(schema_text, range(count)))
        versions = ((n, Version(1, Kind.JSON, digest_of(text), text)) for n, text in texts)
        return {f"schemas/s{n}": Record(FORMAT, 1, versions=(version,)) for n, version in versions}

    registry = Registry.open(url, None)
    await registry.copy.update(records)
    await registry.close()


def _start(contender: Contender, workers: Sequence[str]) -> list[float]:
    began = perf_counter()
    with start_routers(contender, workers) as (router,):
        figures = [perf_counter() - began, router.process.rss_mib()]
        url = f"{router.admin_url}/v1/schemas/refused"
        for body, status in ((_TOO_DEEP, 422), (_TOO_DEEP, 422), (_TOO_LARGE, 413)):
            figures.append(_refusal_ms(url, body, status))
        return figures


def _refusal_ms(url: str, body: bytes, status: int) -> float:
    began = perf_counter()
    try:
        open_local(url, body).close()
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == status:
            return (perf_counter() - began) * 1000
    raise AssertionError(f"expected {status}")
