"""How long one placement takes in a large fleet, and how much memory the index holds."""

import statistics
import tracemalloc
from collections import deque
from collections.abc import Callable
from time import perf_counter

import msgspec

from stoker.prompts.blocks import Key
from stoker.scheduling.bookings import Placement
from stoker.scheduling.placer import Placer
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
        placer, _ = _place_all(keys, setup.size.replicas, workload.cache_tokens)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        on_step()
        micros = Percentiles.of(times)
        figures = statistics.fmean(times), micros.p50, micros.p99, len(placer.index), held / 2**20
        rows.append([workload.name, *(f"{figure:,.0f}" for figure in figures)])
    title = f"Choosing among {setups[0].size.replicas} replicas and recording the choice"
    return Table(title, ["workload", "mean us", "p50", "p99", "index blocks", "MiB"], rows)


def _place_all(keys: list[bytes], replicas: int, cache_tokens: int) -> tuple[Placer, list[float]]:
    placer = Placer()
    for number in range(replicas):
        placer.add(f"replica-{number}", cache_tokens)
    in_flight: deque[Placement] = deque()
    times = []
    for packed in keys:
        key = msgspec.msgpack.decode(packed, type=Key)  # so that the index owns its hashes
        began = perf_counter()
        placement = placer.place(key, now=0)
        times.append((perf_counter() - began) * 1e6)
        assert placement
        in_flight.append(placement)
        if len(in_flight) > replicas:
            placer.first_token(in_flight[-replicas], now=0)
        if len(in_flight) > 8 * replicas:
            placer.finish(in_flight.popleft())
    return placer, times[len(times) // 3 :]
