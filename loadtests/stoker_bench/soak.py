"""One router under many streams, many requests, and very long prompts."""

import asyncio
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, pairwise
from time import monotonic

import aiohttp
import orjson
import uvloop

from stoker.errors import StokerError
from stoker.prompts.loading import find_tokenizer
from stoker.runtime.service import raise_file_limit
from stoker_bench.fleet import simulated_fleet
from stoker_bench.ledger import counted
from stoker_bench.model import MODEL
from stoker_bench.redis_server import RedisServer
from stoker_bench.replay import client_session
from stoker_bench.routers import Contender, RunningRouter, start_routers
from stoker_bench.scenario import load_words
from stoker_bench.tables import Table
from stoker_bench.workloads.base import Span, Words
from stoker_sim.scheduler import Hardware
from stoker_sim.server import ReplicaConfig

_ROUTE = "/v1/chat/completions"
_AT_ONCE = 32
_TENTHS = 10
STEPS = _TENTHS + 2
# The manual's sizing of a router: its base, and each open stream with a body of 1,000 tokens.
_BASE_MIB, _STREAM_KIB = 150, 25 + 6
#: Over the last seven tenths of the requests. Less would trip on the allocator's noise, and this
#: finds a leak of 12 bytes a request in a million.
_GROWTH_MIB = 8
#: A short run's index and caches are still filling: by this much a request, for this many.
_FILLING_KIB, _FILLING_REQUESTS = 2, 100_000


def memory_violations(
    streams: int, peak: float, requests: int, over_time: Sequence[float]
) -> list[str]:
    """`peak` is the RSS with that many streams open, and `over_time` after each tenth, in MiB."""
    found = []
    if peak > (bound := _BASE_MIB + streams * _STREAM_KIB / 1024):
        found.append(f"{streams:,} streams took {peak:.0f} MiB, and the bound is {bound:.0f}")
    filling = max(min(requests, _FILLING_REQUESTS) - 0.3 * requests, 0) * _FILLING_KIB / 1024
    if (growth := over_time[-1] - over_time[2]) > (bound := _GROWTH_MIB + filling):
        found.append(f"memory grew by {growth:.0f} MiB, and the bound is {bound:.0f}")
    return found


def measure_soak(
    tokenizer: str, streams: int, requests: int, prompt: int, on_step: Callable[[], object]
) -> tuple[list[Table], list[str]]:
    """Returns the figures, and each bound on memory that was passed or error in the ledger."""
    raise_file_limit()
    words, folder = load_words(tokenizer), str(find_tokenizer(tokenizer))

    @contextmanager
    def router(step: float, cache: int) -> Iterator[RunningRouter]:
        hardware = Hardware(cache, 1e9, step, 0, chunk_tokens=2**21, max_running=2**20)
        with (
            simulated_fleet([ReplicaConfig(MODEL, folder, hardware=hardware)] * 4) as fleet,
            RedisServer() as redis,
            start_routers(Contender("stoker", flags=f"--redis-url {redis.url}"), fleet) as (
                running,
            ),
        ):
            yield running

    with router(step=0.5, cache=4_000_000) as running:
        held, peak = uvloop.run(_many_streams(running, words, streams))
    on_step()
    # The engine's tokenizer would stall its own streams, so those go to a fleet of their own.
    with _two_models(folder) as running:
        lengths = uvloop.run(_long_prompts(running, words, prompt))
    on_step()
    with router(step=0.0005, cache=400_000) as running:
        memory, over_time = uvloop.run(_many_requests(running, words, requests, on_step))
        miscounts = _ledger_violations(running, requests)
    return [held, lengths, memory], memory_violations(
        streams, peak, requests, over_time
    ) + miscounts


def _ledger_violations(router: RunningRouter, requests: int) -> list[str]:
    def in_ledger() -> int:
        return counted(router.admin_url, "requests").total()

    with suppress(StokerError):  # the last second's are still to be written
        router.process.wait_until(lambda: in_ledger() >= requests, seconds=20)
    found = in_ledger()
    return [] if found == requests else [f"the ledger has {found:,} of {requests:,} requests"]


@contextmanager
def _two_models(folder: str) -> Iterator[RunningRouter]:
    roomy = Hardware(cache_tokens=4_000_000, prefill_rate=1e9, chunk_tokens=2**21)
    with (
        simulated_fleet([ReplicaConfig(MODEL, folder, hardware=roomy)]) as long,
        simulated_fleet([ReplicaConfig("bystander", folder)]) as other,
        start_routers(Contender("stoker"), long + other) as (running,),
    ):
        yield running


def _body(words: Words, number: int, tokens: int, answer: int, model: str = MODEL) -> bytes:
    """Half of the prompt is one of 200 system prompts, and the rest is never repeated."""
    spans = Span(number % 200 * 1009, tokens // 2, True), Span(10**6 + number, tokens // 2, True)
    messages = [
        {"role": role, "content": words.text(span)}
        for role, span in zip(("system", "user"), spans, strict=True)
    ]
    body = {"model": model, "messages": messages, "max_tokens": answer, "stream": answer > 1}
    return orjson.dumps(body)


async def _answered(session: aiohttp.ClientSession, url: str, body: bytes, key: int = 0) -> None:
    headers = {"authorization": f"Bearer {key}"}
    async with session.post(url + _ROUTE, data=body, headers=headers) as response:
        _check(response.status, await response.read())


def _check(status: int, answer: bytes) -> None:
    if b'"finish_reason":"length"' not in answer:
        raise StokerError(f"a request failed with {status}: {answer[-200:]!r}")


async def _many_streams(router: RunningRouter, words: Words, streams: int) -> tuple[Table, float]:
    """Each gets two tokens a second, for long enough that all are open together."""
    answer, open_now, most_open, peak = 16 + streams // 100, 0, 0, 0.0
    starting = asyncio.Semaphore(1000)

    async def stream(number: int) -> None:
        nonlocal open_now, most_open
        async with starting:
            body = _body(words, number, 1000, answer)
            response = await session.post(router.url + _ROUTE, data=body)
        open_now += 1
        most_open = max(most_open, open_now)
        async with response:
            _check(response.status, await response.read())
        open_now -= 1

    async with client_session() as session:
        running = asyncio.gather(*map(stream, range(streams)))
        while not running.done():
            peak = max(peak, router.process.rss_mib())
            await asyncio.wait([running], timeout=0.2)
        await running
    columns = ["streams", "open at once", "peak RSS MiB"]
    row = [f"{streams}", f"{most_open}", f"{peak:.0f}"]
    return Table("Streams on one router", columns, [row]), peak


async def _long_prompts(router: RunningRouter, words: Words, longest: int) -> Table:
    arrivals: list[float] = []

    async def stand_by() -> None:
        body = _body(words, 0, 100, 100_000, "bystander")
        async with session.post(router.url + _ROUTE, data=body) as response:
            async for _ in response.content.iter_any():
                arrivals.append(monotonic())

    rows, numbers = [], count(1)
    async with client_session() as session:
        bystander = asyncio.create_task(stand_by())
        for tokens in (100, longest // 10, longest):
            bodies = [_body(words, next(numbers), tokens, 1) for _ in range(10)]
            await asyncio.sleep(0.5)
            since, seconds = len(arrivals) - 1, []
            for body in bodies:
                before = router.process.cpu_seconds()
                await _answered(session, router.url, body)
                seconds.append(router.process.cpu_seconds() - before)
                await asyncio.sleep(0.1)
            gap = max(later - earlier for earlier, later in pairwise(arrivals[since:]))
            cpu = statistics.fmean(seconds)
            rows.append([f"{tokens}", f"{cpu * 1000:.0f}", f"{gap * 1000:.0f}"])
        bystander.cancel()
    columns = ["prompt tokens", "router CPU ms", "longest gap in another stream, ms"]
    return Table("Long prompts, beside a stream with a token every 8 ms", columns, rows)


async def _many_requests(
    router: RunningRouter, words: Words, requests: int, on_step: Callable[[], object]
) -> tuple[Table, list[float]]:
    """One in eight streams, and each has a bearer token of its own."""

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            body = _body(words, number, 400, 1 if number % 8 else 3)
            await _answered(session, router.url, body, number)

    rows, sizes = [], []
    async with client_session() as session:
        for start, stop in pairwise(requests * tenth // _TENTHS for tenth in range(_TENTHS + 1)):
            numbers = iter(range(start, stop))
            await asyncio.gather(*(client(numbers) for _ in range(_AT_ONCE)))
            sizes.append(router.process.rss_mib())
            rows.append([f"{stop}", f"{sizes[-1]:.0f}"])
            on_step()
    return Table("Memory over many requests", ["requests", "RSS MiB"], rows), sizes
