from dataclasses import replace

import pytest

from stoker.scheduling.placement import Policy
from stoker_bench.scenario import Setup, workload_of
from stoker_bench.workloads.base import Size
from tests.gateway import gateway_to
from tests.support import INSTANT, MODEL

pytestmark = pytest.mark.process


@pytest.fixture
def workload():
    return workload_of(Setup("agents", Size(requests=150, replicas=3)))


async def test_as_envoys_picker_it_hits_within_a_point_of_the_proxy(bed, workload):
    """One request at a time, and on one fleet, so that prompts have the same homes."""
    hardware = replace(INSTANT, cache_tokens=workload.cache_tokens, page_size=16)
    replicas = await bed.replicas(3, hardware=hardware)

    async def hit_rate(**settings):
        for replica in replicas:
            assert (await bed.direct(replica).post(None, "/flush_cache?timeout=30")).status == 200
        front = served = await bed.router(replicas, disable_pacing=True, **settings)
        if "picker_port" in settings:
            front = await gateway_to(bed, served, replicas)
        prompt = cached = 0
        for request in workload.requests:
            usage = (await front.post(request.body(MODEL) | {"max_tokens": 2})).events[-1]["usage"]
            prompt += usage["prompt_tokens"]
            cached += (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return cached / prompt

    proxy, picker = await hit_rate(), await hit_rate(picker_port=0)
    assert picker == pytest.approx(proxy, abs=0.01)
    assert await hit_rate(policy=Policy.ROUND_ROBIN) < proxy - 0.1
