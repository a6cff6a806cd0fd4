"""One fault at a time, in an order that follows from the seed."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from stoker.prompts.keyer import Keyer
from stoker.prompts.loading import find_tokenizer
from stoker_bench.chaos.caller import ALLOWED, Caller, small_socket
from stoker_bench.chaos.parts import Deployment, Operator, Part
from stoker_bench.chaos.receipts import BOUNDED, EXACT, Receipt, audit
from stoker_bench.ledger import counted
from stoker_bench.model import CHAT_TEMPLATE
from stoker_bench.scenario import load_keyer, load_words
from stoker_bench.workloads.base import Words

#: More than the replicas have slots for, so that the routers' queues take part.
_CALLERS = 40
_COUNTS = ("in_flight", "queued_tokens", "queue_requests", "queue_bytes", "tenant_waiting_requests")


class Verdict(NamedTuple):
    """The faults of a run, and how its requests ended."""

    faults: Counter[str]
    endings: Counter[str]
    #: What was not back at zero when the load had stopped.
    leaks: list[str]
    #: Tenants, by how the ledger compares with what their callers were told.
    ledger: Counter[str]

    @property
    def violations(self) -> list[str]:
        allowed = (*ALLOWED, EXACT, BOUNDED)
        return [each for each in self.endings + self.ledger if each not in allowed] + self.leaks


def run_chaos(
    tokenizer: str,
    faults: int,
    seed: int,
    on_fault: Callable[[str], object],
    operator: Operator | None = None,
) -> Verdict:
    keyer, words = load_keyer(tokenizer, CHAT_TEMPLATE), load_words(tokenizer)
    with Deployment(str(find_tokenizer(tokenizer)), operator) as deployment:
        deployment.start()
        plan = _plan(deployment.parts, faults, random.Random(seed))
        return asyncio.run(_run(deployment, keyer, words, plan, seed, on_fault))


def _plan(parts: list[Part], faults: int, chance: random.Random) -> list[tuple[Part, str, float]]:
    """Every fault of every kind of part comes once before any comes again."""
    deck = sorted({(part.kind, fault) for part in parts for fault in part.faults})
    order: list[tuple[str, str]] = []
    while len(order) < faults:
        order += chance.sample(deck, len(deck))
    return [
        (
            chance.choice([part for part in parts if part.kind == kind]),
            fault,
            chance.uniform(0.5, 5),
        )
        for kind, fault in order[:faults]
    ]


async def _run(
    deployment: Deployment,
    keyer: Keyer,
    words: Words,
    plan: list[tuple[Part, str, float]],
    seed: int,
    on_fault: Callable[[str], object],
) -> Verdict:
    verdict, is_over = Verdict(Counter(), Counter(), [], Counter()), asyncio.Event()
    receipts: list[Receipt] = []

    async def keep_calling(caller: Caller) -> None:
        while not is_over.is_set():
            verdict.endings[await caller.call(deployment.routers, verdict.faults.total())] += 1
        receipts.extend(caller.receipts)

    connector = aiohttp.TCPConnector(limit=0, socket_factory=small_socket)
    headers = {"content-type": "application/json"}
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers, read_bufsize=2048) as session,
        asyncio.TaskGroup() as group,
    ):
        for number in range(_CALLERS):
            group.create_task(keep_calling(Caller(session, keyer, words, f"{seed} {number}")))
        for part, fault, seconds in plan:
            await asyncio.sleep(1.5)
            await part.suffer(fault, seconds)
            verdict.faults[f"{fault} {part.kind}"] += 1
            on_fault(f"{fault} {part.kind}")
        is_over.set()
    admin_url = deployment.routers[0].ready_url.removesuffix("/readyz")
    with suppress(TimeoutError):
        async with asyncio.timeout(20):
            while True:
                verdict.leaks[:] = await asyncio.to_thread(_leaks, deployment)
                ledger = await asyncio.to_thread(counted, admin_url, "output_tokens")
                verdict = verdict._replace(ledger=audit(receipts, ledger))
                if not verdict.leaks and verdict.ledger.keys() <= {EXACT, BOUNDED}:
                    break
                await asyncio.sleep(0.2)
    return verdict


def _leaks(deployment: Deployment) -> list[str]:
    counts = dict(zip(_COUNTS, deployment.gauges(*_COUNTS), strict=True))
    counts["requests in the engines"] = deployment.engine_requests()
    serving, peers = deployment.gauges("replicas_serving", "peer_routers")
    routers = len(deployment.routers)
    counts["replicas still out"] = routers * len(deployment.replicas) - serving
    counts["routers unheard"] = routers * (routers - 1) - peers
    for part in deployment.parts:
        assert part.process
        name = f"errors in a {part.kind}'s log"
        counts[name] = counts.get(name, 0) + part.errors + part.process.output().count("Traceback")
    return [f"{name}: {count:g}" for name, count in counts.items() if count]
