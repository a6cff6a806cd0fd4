"""How long one placement takes in a large fleet, and how much memory the index holds."""

import gc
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
from stoker.scheduling.queue import Ticket
from stoker.scheduling.scheduler import Scheduler
from stoker_bench.model import MODEL
from stoker_bench.results import Percentiles
from stoker_bench.scenario import Setup, load_keyer, workload_of
from stoker_bench.tables import Table

#: Each replica's requests in a second. One of them awaits its prefill, and the rest are decoding.
_RATE = 8


def measure_decisions(setups: list[Setup], on_step: Callable[[], object]) -> Table:
    gc.set_threshold(20_000)  # as in a router
    rows = []
    for setup in setups:
        workload, keyer = workload_of(setup), load_keyer(setup.tokenizer, setup.chat_template)
        keys = [
            msgspec.msgpack.encode(keyer.key(request.api.shape, request.prompt(), MODEL))
            for request in workload.requests
        ]
        on_step()
        gc.freeze()  # a router does not have the workload to look through
        _, times, recording = _place_all(keys, setup.size.replicas, workload.cache_tokens)
        on_step()
        tracemalloc.start()
        pool, *_ = _place_all(keys, setup.size.replicas, workload.cache_tokens)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        on_step()
        micros = Percentiles.of(times)
        means = statistics.fmean(times), statistics.fmean(recording)
        figures = means[0], micros.p50, micros.p99, means[1], len(pool.index), held / 2**20
        rows.append([workload.name, *(f"{figure:,.0f}" for figure in figures)])
    title = f"Choosing among {setups[0].size.replicas} replicas and booking the choice"
    columns = ["workload", "mean us", "p50", "p99", "confirming and closing", "index blocks", "MiB"]
    return Table(title, columns, rows)


def _place_all(
    keys: list[bytes], replicas: int, cache_tokens: int
) -> tuple[Pool, list[float], list[float]]:
    scheduler = Scheduler()
    pool = scheduler.add_model(MODEL)
    for number in range(replicas):
        pool.add(f"replica-{number}", cache_tokens)
    in_flight: deque[Lease] = deque()
    choosing, recording = [], []
    for number, packed in enumerate(keys):
        now = number / (_RATE * replicas)
        key = msgspec.msgpack.decode(packed, type=Key)  # so that the index owns its hashes
        began = perf_counter()
        result = scheduler.submit(Demand(MODEL, key=key), now)
        chosen = perf_counter()
        if isinstance(result, Lease):
            in_flight.append(result)
        elif isinstance(result, Ticket):
            scheduler.cancel(result)
        if len(in_flight) > replicas:
            in_flight[-replicas - 1].confirm(now)
        if len(in_flight) > _RATE * replicas:
            in_flight.popleft().close(now)
        choosing.append((chosen - began) * 1e6)
        recording.append((perf_counter() - chosen) * 1e6)
    return pool, choosing[len(keys) // 3 :], recording[len(keys) // 3 :]
