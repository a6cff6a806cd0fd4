import pytest

from stoker.wire.usage import Usage
from tests.core.scheduling.support import Harness, key


def test_a_request_that_is_not_served_leaves_no_trace():
    fleet = Harness("a", cache_tokens=10_000)
    for n in range(9):
        fleet.serve(key((n, 1024)))
    pool, bit = fleet.pool, fleet.pool.replicas["a"].bit

    def state():
        pool.update_estimates()
        return pool.index.dump(bit), pool.popularity.dump(), pool.estimates, pool.typical_answer

    before, too_long = state(), key((0, 50_000))
    for _ in range(40):
        fleet.send(too_long).close(0, Usage(50_000, 0, 0))
    assert state() == before
    assert fleet.held(too_long, "a") == 1024


def test_a_burst_follows_its_first_request_before_that_is_answered():
    fleet = Harness()
    first = fleet.send(key((1, 4096), (2, 100)), on="c")
    second = fleet.send(key((1, 4096), (3, 100)))
    assert (second.replica.name, second.choice.cached, second.queued_tokens) == ("c", 4096, 100)
    first.close(0)
    second.confirm(0)
    assert fleet.held(key((1, 4096)), "c") == 4096


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_a_lease_that_outlives_its_replica_does_not_touch_the_next_one(is_confirmed):
    fleet, prompt = Harness("a"), key((1, 1024))
    old = fleet.send(prompt)
    fleet.pool.remove("a")
    new = fleet.pool.add("a", 10**6)
    assert fleet.held(prompt, "a") == 0
    fleet.send(key((1, 512)))
    if is_confirmed:
        old.confirm(0)
    old.close(0, Usage(1024, 0, 1))
    assert (fleet.held(prompt, "a"), new.in_flight) == (512, 1)


def test_a_miss_that_the_engine_reports_drops_what_is_older():
    fleet = Harness("a")
    for n in range(20):
        fleet.serve(key((n, 1024)))
    lease = fleet.start(key((5, 1024)))
    assert lease.choice.cached == 1024
    lease.close(0, Usage(1024, 0, 1))
    assert [fleet.held(key((n, 1024)), "a") for n in (4, 6)] == [0, 1024]


def test_a_hit_that_the_index_had_dropped_makes_it_keep_more():
    fleet = Harness("a", cache_tokens=10_240)
    for n in range(40):
        fleet.start(key((n, 1024))).close(0, Usage(1024, 1000 if n > 20 else 0, 1))
    assert fleet.held(key((25, 1024)), "a") == 1024


def test_answers_and_hits_are_learned_from_what_was_served():
    fleet = Harness("a")
    for _ in range(1000):
        fleet.start(key((1, 1024))).close(0, Usage(1024, 1024, 500))
    fleet.pool.update_estimates()
    assert fleet.pool.typical_answer == pytest.approx(500)
    assert fleet.pool.estimates.reuse == pytest.approx(0.98, abs=0.01)


@pytest.mark.parametrize(("cached", "is_evicted"), [(639, True), (640, False)])
def test_a_small_shortfall_in_cached_tokens_is_not_taken_for_an_eviction(cached, is_evicted):
    fleet = Harness("a")
    for n in range(20):
        fleet.serve(key((n, 1024)))
    fleet.start(key((5, 1024))).close(0, Usage(1024, cached, 1))
    assert fleet.held(key((4, 1024)), "a") == (0 if is_evicted else 1024)
