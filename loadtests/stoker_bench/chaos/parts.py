"""The processes of a deployment, and what can be done to each."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from time import monotonic
from typing import NamedTuple

import msgspec
from redis import Redis

from stoker.wire.reports import Loads
from stoker_bench.model import CHAT_TEMPLATE, MODEL
from stoker_bench.processes import STOKER, Process, fetch
from stoker_bench.redis_server import redis_command
from stoker_sim.ports import free_ports

# A frozen replica is given up after twice this.
_STALL_SECONDS = 1.5
#: Callers change to the next three at each fault, so that what one fault leaves uncertain does not
#: hide another's error in the ledger. The last is for callers that leave.
KEYS = [f"team-{number}" for number in range(301)]


class Operator(NamedTuple):
    """How to run the operator beside the other parts."""

    command: Sequence[object]
    #: The addresses and ports that its pod objects have, for the replicas to listen on.
    pods: Sequence[tuple[str, int]]


@dataclass(eq=False)
class Part:
    """One process that faults are aimed at, with its history of outages."""

    kind: str
    command: Sequence[object]
    #: Answers once it is up. Without one, it is up when it has started.
    ready_url: str = ""
    url: str = ""
    process: Process | None = None
    #: Logged by its earlier processes.
    errors: int = 0
    #: When it was stopped, and when it was back.
    outages: list[list[float]] = field(default_factory=list)
    #: When it was killed without warning.
    kills: list[float] = field(default_factory=list)

    def start(self) -> None:
        self.process = Process(self.kind, self.command)

    def wait(self) -> None:
        assert self.process
        if self.ready_url:
            self.process.wait_for(self.ready_url)

    def close(self) -> None:
        if self.process:
            self.errors += self.process.output().count("Traceback")
            self.process.__exit__()
            self.process = None

    def was_down(self, began: float, ended: float) -> bool:
        return any(out <= ended and began <= back for out, back in self.outages)

    async def suffer(self, fault: str, seconds: float) -> None:
        assert self.process
        child = self.process.child
        if fault == "freeze":
            child.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            child.send_signal(signal.SIGCONT)
        elif fault == "reset":
            await asyncio.to_thread(self._reset)
        else:
            self.outages.append(outage := [monotonic(), float("inf")])
            if fault == "restart":
                child.terminate()
                await asyncio.to_thread(child.wait, 120)
            else:
                self.kills.append(monotonic())
            await asyncio.to_thread(self.close)
            await asyncio.sleep(seconds if fault == "kill" else 0)
            await asyncio.to_thread(self.start)
            await asyncio.to_thread(self.wait)
            outage[1] = monotonic()

    @property
    def faults(self) -> list[str]:
        return ["kill", "freeze", "restart", *["reset"] * (self.kind in ("replica", "Redis"))]

    def _reset(self) -> None:
        assert self.process
        if self.kind == "replica":
            self.process.child.send_signal(signal.SIGUSR1)
            return
        with Redis.from_url(self.url) as redis:
            for kind in ("normal", "pubsub"):
                redis.client_kill_filter(_type=kind)


class Deployment(ExitStack):
    """Three simulated replicas, two routers, Redis, and whatever keeps the replicas warm."""

    def __init__(self, tokenizer: str, operator: Operator | None = None) -> None:
        """Without an operator, `stoker warm --watch` runs the same warming code."""
        super().__init__()
        ports = iter(free_ports(8))
        redis = _redis(next(ports), self.enter_context(TemporaryDirectory()))
        places = operator.pods if operator else [("127.0.0.1", next(ports)) for _ in range(3)]
        self.replicas = [_replica(*place, tokenizer) for place in places]
        shared = ["--redis-url", redis.url, "--worker-urls", *(r.url for r in self.replicas)]
        self.routers = [_router(next(ports), next(ports), shared) for _ in range(2)]
        warmer = Part("warmer", [*STOKER, "warm", "--watch", *shared])
        if operator:
            warmer = Part("operator", [*operator.command, "--redis-url", redis.url])
        self.parts = [redis, *self.replicas, *self.routers, warmer]

    def start(self) -> None:
        for part in self.parts:
            self.callback(part.close)
            part.start()
        for part in self.parts:
            part.wait()

    def gauges(self, *names: str) -> list[float]:
        """The sum of each over the routers."""
        pages = (fetch(router.ready_url.replace("readyz", "metrics")) for router in self.routers)
        lines = b"".join(page or b"" for page in pages).decode().splitlines()
        samples = [(line.partition("{")[0].split()[0], line.split()[-1]) for line in lines]
        return [sum(float(v) for name, v in samples if name == f"stoker_{n}") for n in names]

    def engine_requests(self) -> int:
        pages = (fetch(f"{replica.url}/v1/loads") or b"" for replica in self.replicas)
        loads = (msgspec.json.decode(page, type=Loads).loads[0] for page in pages)
        return sum(load.num_running_reqs + load.num_waiting_reqs for load in loads)


def _redis(port: int, folder: str) -> Part:
    """It keeps its data as the chart's does."""
    durable = ["--dir", folder, "--appendonly", "yes", "--appendfsync", "always"]
    return Part("Redis", [*redis_command(port), *durable], url=f"redis://127.0.0.1:{port}")


def _replica(host: str, port: int, tokenizer: str) -> Part:
    url = f"http://{host}:{port}"
    command = [sys.executable, "-m", "stoker_sim", "--model-path", tokenizer, "--port", port]
    flags = ["--host", host, "--served-model-name", MODEL, "--chat-template", CHAT_TEMPLATE]
    return Part("replica", [*command, *flags, "--max-running-requests", 8], f"{url}/ready", url)


def _router(port: int, admin: int, shared: Sequence[object]) -> Part:
    flags = f"""--port {port} --prometheus-port {admin} --shutdown-delay-secs 0.2
        --stall-timeout-secs {_STALL_SECONDS} --health-check-interval-secs 0.25"""
    ready_url, url = f"http://127.0.0.1:{admin}/readyz", f"http://127.0.0.1:{port}"
    command = [*STOKER, "router", *flags.split(), *shared, "--client-key", *KEYS]
    return Part("router", command, ready_url, url)
