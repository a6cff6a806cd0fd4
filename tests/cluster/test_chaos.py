"""The chaos run with the real operator, which warms the replicas through their pod objects."""

import asyncio

import pytest

from stoker_bench.chaos.parts import Operator
from stoker_bench.chaos.run import run_chaos
from stoker_bench.processes import STOKER
from tests.cluster.support import schema_registry
from tests.cluster.test_operator import entry


@pytest.mark.long
@pytest.mark.timeout(1200)
async def test_no_request_notices_what_happens_to_the_operator(space, tokenizer_dir, port, redis):
    addresses = [f"127.0.0.{number}" for number in (2, 3, 4)]
    await space.apply(schema_registry("team", schemas=[entry()], port=port))
    for number, address in enumerate(addresses):
        await space.add_pod(f"engine-{number}", address, ready=False, gated=True)
    flags = f"--namespace {space.name} --prometheus-port 0 --lease-secs 2"
    operator = Operator([*STOKER, "operator", *flags.split()], [(a, port) for a in addresses])
    verdict = await asyncio.to_thread(run_chaos, str(tokenizer_dir), 28, 1, print, operator)
    print(verdict)
    assert verdict.violations == []
    assert sum(count for fault, count in verdict.faults.items() if "operator" in fault) == 6
    for number in range(3):
        await space.gate_is(f"engine-{number}", "True")
