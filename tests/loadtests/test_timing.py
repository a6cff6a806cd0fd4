import pytest

from stoker_bench.timing import time_steps
from stoker_sim.profiles import PROFILES


async def test_a_replica_is_timed_against_a_profile(bed):
    profile = PROFILES["llama-8b-h100"]
    (replica,) = await bed.replicas(hardware=profile.faster(20))
    timings = await time_steps(replica.url, profile, 1024)
    assert [each.predicted / each.measured for each in timings] == pytest.approx([20] * 5, rel=0.01)
