"""Simulated replicas in a process of their own."""

import asyncio
import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import msgspec
import tokenizers
import uvloop

from stoker.prompts.loading import find_tokenizer, load_model_files
from stoker_bench.model import MODEL
from stoker_bench.processes import Process
from stoker_sim.hardware import Hardware
from stoker_sim.ports import free_ports
from stoker_sim.server import ReplicaConfig, SimulatedReplica


def replica_config(
    tokenizer: str, chat_template: Path, hardware: Hardware, kv_events: bool
) -> ReplicaConfig:
    return ReplicaConfig(
        MODEL,
        str(find_tokenizer(tokenizer)),
        str(chat_template.resolve()),
        hardware,
        # An event for each token would cost more CPU than all the rest, and change no figure.
        stream_interval=2**20,
        kv_events=kv_events,
        stamps_arrival=True,
    )


@contextmanager
def simulated_fleet(configs: Sequence[ReplicaConfig]) -> Iterator[list[str]]:
    """Yields their URLs. They share the first one's tokenizer."""
    ports = free_ports(len(configs))
    # Equal neighbours are named once, since an argument may have only 128 KiB.
    runs = groupby(zip(ports, configs, strict=True), key=lambda pair: pair[1])
    plan = msgspec.json.encode([(each, [port for port, _ in run]) for each, run in runs]).decode()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with Process("the simulated fleet", [sys.executable, "-m", __name__, plan]) as process:
        process.wait_for(f"{urls[-1]}/ready")
        yield urls


async def _serve(plan: dict[int, ReplicaConfig]) -> None:
    first = next(iter(plan.values()))
    template = Path(first.chat_template) if first.chat_template else None
    keyer = load_model_files(first.tokenizer_path).keyer(template)
    replicas = {port: SimulatedReplica(config, keyer) for port, config in plan.items()}
    for port, replica in replicas.items():
        await replica.start(port)
    gc.freeze()
    gc.set_threshold(50_000)  # a collection stalls every replica
    await asyncio.Future()


if __name__ == "__main__":
    tokenizers.set_max_threads(1)
    runs = msgspec.json.decode(sys.argv[1], type=list[tuple[ReplicaConfig, list[int]]])
    uvloop.run(_serve({port: config for config, ports in runs for port in ports}))
