import pytest

from stoker.scheduling.traits import Traits
from stoker.wire.reports import RankLoad
from tests.core.scheduling.support import FLOOD, QUIET, Harness, random_key


def report_prefills(fleet, *work):
    """Each item is the tokens and the seconds of the prefills between two reports."""
    tokens = seconds = 0
    for more_tokens, more_seconds in work:
        tokens, seconds = tokens + more_tokens, seconds + more_seconds
        load = RankLoad(total_prefill_uncached_tokens=tokens, total_prefill_busy_us=seconds * 1e6)
        fleet.pool.take_report("a", load)
        fleet.pool.update_estimates()
    return fleet.pool.estimates.rates.prefill


@pytest.mark.parametrize("canary_tokens", [1, 65])
def test_a_canary_on_an_idle_fleet_does_not_slow_the_next_burst(canary_tokens):
    fleet = Harness("a")
    assert report_prefills(fleet, (30_000, 1), *[(canary_tokens, 0.0103)] * 300) == 30_000
    assert all(fleet.arrive(FLOOD, random_key(n), prefills=False) for n in range(32))


def test_a_slow_engine_is_learned_from_few_tokens():
    assert report_prefills(Harness("a"), (200, 1)) == 200


@pytest.mark.parametrize("in_first_stage", [1, 8])
def test_a_pipeline_is_not_held_to_the_requests_of_one_stage(in_first_stage):
    fleet = Harness("")
    replica = fleet.pool.add("a", 100_000, traits=Traits(pipeline_stages=4))
    for n in range(32):
        fleet.arrive((FLOOD, QUIET)[n % 2], random_key(n))
    load = RankLoad(0, in_first_stage, num_used_tokens=85_000, max_total_num_tokens=100_000)
    fleet.pool.take_report("a", load)
    assert (replica.max_running, replica.external_requests) == (37, 0)
