"""How long one placement takes in a large fleet, and how much memory the index holds."""

import statistics
import tracemalloc
from collections import deque
from collections.abc import Callable
from time import perf_counter

import msgspec

from stoker.prompts.blocks import Key
from stoker.scheduling.bookings import Lease
from stoker.scheduling.demand import Demand
from stoker.scheduling.pool import Pool
from stoker.scheduling.scheduler import Options, Scheduler
from stoker_bench.model import MODEL
from stoker_bench.results import Percentiles
from stoker_bench.scenario import Setup, load_keyer, workload_of
from stoker_bench.tables import Table


def measure_decisions(setups: list[Setup], on_step: Callable[[], object]) -> Table:
    rows = []
    for setup in setups:
        workload, keyer = workload_of(setup), load_keyer(setup.tokenizer, setup.chat_template)
        keys = [
            msgspec.msgpack.encode(keyer.key(request.api.shape, request.prompt(), MODEL))
            for request in workload.requests
        ]
        on_step()
        _, times = _place_all(keys, setup.size.replicas, workload.cache_tokens)
        on_step()
        tracemalloc.start()
        pool, _ = _place_all(keys, setup.size.replicas, workload.cache_tokens)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        on_step()
        micros = Percentiles.of(times)
        figures = statistics.fmean(times), micros.p50, micros.p99, len(pool.index), held / 2**20
        rows.append([workload.name, *(f"{figure:,.0f}" for figure in figures)])
    title = f"Choosing among {setups[0].size.replicas} replicas and recording the choice"
    return Table(title, ["workload", "mean us", "p50", "p99", "index blocks", "MiB"], rows)


def _place_all(keys: list[bytes], replicas: int, cache_tokens: int) -> tuple[Pool, list[float]]:
    scheduler = Scheduler(Options(has_queue=False))
    pool = scheduler.add_model(MODEL)
    for number in range(replicas):
        pool.add(f"replica-{number}", cache_tokens)
    in_flight: deque[Lease] = deque()
    times = []
    for packed in keys:
        key = msgspec.msgpack.decode(packed, type=Key)  # so that the index owns its hashes
        began = perf_counter()
        lease = scheduler.submit(Demand(MODEL, key=key), now=0)
        assert isinstance(lease, Lease)
        in_flight.append(lease)
        if len(in_flight) > replicas:
            in_flight[-replicas - 1].confirm(now=0)
        times.append((perf_counter() - began) * 1e6)
        if len(in_flight) > 8 * replicas:
            in_flight.popleft().close(now=0)
    return pool, times[len(times) // 3 :]
