import pytest

from stoker.scheduling.demand import Refusal, RunsOn
from stoker.scheduling.pairs import demand_by_replica
from stoker.scheduling.replica import Capabilities
from stoker.scheduling.traits import Traits
from stoker.wire.reports import RankLoad, Role
from tests.core.scheduling.support import Harness, key, random_key

PAIR = {"runs_on": RunsOn.PAIR}


def fleet(wholes="", prefills="p", decoders="de"):
    harness = Harness(wholes)
    for names, role in ((prefills, Role.PREFILL), (decoders, Role.DECODE)):
        for name in names:
            harness.pool.add(name, 100_000, traits=Traits(role=role))
    return harness


def loads(harness):
    return {name: replica.in_flight for name, replica in harness.pool.replicas.items()}


def test_a_lease_holds_its_prefill_replica_until_the_transfer_and_its_decoder_to_the_end():
    harness = fleet(decoders="d")
    lease = harness.send(random_key(1), **PAIR)
    assert loads(harness) == {"p": 1, "d": 1}
    lease.hand_over(0)
    assert (loads(harness), lease.replica.queued_tokens) == ({"p": 0, "d": 1}, 0)
    lease.close(0)
    assert (loads(harness), lease.decoder.own_decode_tokens) == ({"p": 0, "d": 0}, 0)
    harness.send(random_key(2), **PAIR).close(0)
    assert (loads(harness), lease.decoder.awaiting_prefill) == ({"p": 0, "d": 0}, 0)


def test_a_request_for_a_whole_replica_never_gets_one_side_of_a_pair():
    assert isinstance(fleet().send(random_key(1)), Refusal)
    mixed = fleet("w")
    assert {mixed.start(random_key(seed, 9000)).replica.name for seed in range(20)} == {"w"}


def test_decode_replicas_are_filled_by_memory_and_not_by_count():
    harness = fleet()
    large = harness.start(random_key(0, 50_000), **PAIR).decoder
    assert large not in {harness.start(random_key(seed), **PAIR).decoder for seed in range(1, 20)}


def test_a_decode_replica_without_a_free_slot_is_passed_over():
    harness = fleet()
    harness.pool.take_report("d", RankLoad(max_running_requests=2, num_running_reqs=2))
    assert {harness.start(random_key(seed, 30_000), **PAIR).decoder.name for seed in range(3)} == {
        "e"
    }


@pytest.mark.parametrize("why", ["excluded", "last_resort", "draining", "adapter", "rendering"])
def test_a_decode_replica_is_avoided_for_the_reasons_that_any_replica_is(why):
    harness, demand = fleet(), PAIR | {"adapter": "a"}
    match why:
        case "draining":
            harness.pool.set_draining("d", True)
        case "adapter":
            harness.pool.update("e", True, Capabilities(adapters=frozenset("a")))
        case "rendering":
            harness.pool.update("d", True, Capabilities(rendering="other"))
        case _:
            demand[why] = ["d"]
    assert {harness.start(random_key(seed), **demand).decoder.name for seed in range(4)} == {"e"}


def test_with_no_decode_replica_left_a_whole_one_takes_over():
    harness = fleet("w", decoders="d")
    assert harness.serve(random_key(1, 9000), excluded=["d"], **PAIR) == "w"
    harness.pool.update("d", False)
    assert harness.serve(random_key(2, 9000), **PAIR) == "w"


def test_a_long_new_prompt_goes_to_a_pair_and_a_short_one_to_an_idle_whole_replica():
    harness = fleet("w")
    assert harness.serve(random_key(1, 4000), **PAIR) == "p"
    assert harness.serve(random_key(2, 200), **PAIR) == "w"


def test_a_short_prompt_leaves_a_busy_whole_replica_for_a_pair():
    harness = fleet("w")
    for seed in range(30):
        harness.start(random_key(seed, 100))
    assert harness.serve(random_key(99, 200), **PAIR) == "p"


@pytest.mark.parametrize("holder", ["w", "p"])
def test_a_mostly_cached_prompt_stays_on_the_side_that_has_it(holder):
    harness = fleet("w")
    harness.serve(key((1, 8000)), excluded={"w", "p"} - {holder}, **PAIR)
    assert harness.serve(key((1, 8000), (2, 1500)), **PAIR) == holder


def test_what_waits_asks_for_more_of_the_role_that_is_short():
    harness = fleet(decoders="d")
    leases = [harness.send(random_key(seed), **PAIR) for seed in range(10)]
    for lease in leases[:4]:
        lease.hand_over(0)
    assert demand_by_replica(harness.pool, waiting=20) == {"p": 26, "d": 4}
    harness.pool.take_report("d", RankLoad(max_running_requests=4, num_running_reqs=4))
    assert demand_by_replica(harness.pool, waiting=20) == {"p": 1, "d": 30}
