import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from stoker.scheduling.homes import home_count
from stoker.scheduling.placement import Policy, Reason
from stoker.scheduling.replica import Capabilities
from stoker.wire.reports import RankLoad
from tests.core.scheduling.support import FLOOD, QUIET, Harness, key


def turn(chat, number):
    return key((0, 6000), (chat + 1, 30), (chat + 1, 150 * number), opening_after=2)


@pytest.mark.parametrize(("share", "homes"), [(0.01, 1), (0.0625, 1), (0.07, 2), (0.2, 4), (1, 8)])
def test_a_prefix_has_homes_in_proportion_to_its_share(share, homes):
    assert home_count(share, 8) == homes


def test_chats_with_one_system_prompt_spread_and_each_stays_on_one_replica():
    fleet = Harness()
    places = [{fleet.serve(turn(chat, number)) for number in range(5)} for chat in range(200)]
    assert all(len(place) == 1 for place in places)
    counts = Counter(place.pop() for place in places)
    assert len(counts) == 4 and min(counts.values()) >= 25


def test_a_hot_prompt_spills_in_a_stable_order_but_only_under_load():
    def hold_open(fleet):
        return [fleet.start(key((1, 2000))).replica.name for _ in range(64)]

    names = hold_open(Harness())
    assert names == hold_open(Harness("dcba"))
    assert len(set(names)) == 4 and max(Counter(names).values()) <= 24
    for token in range(8):
        fleet = Harness()
        assert len({fleet.serve(key((token, 2000))) for _ in range(64)}) == 1


def choices(names):
    fleet, chance = Harness(names), random.Random(0)
    return "".join(
        fleet.serve(key((chance.randrange(40), 500), (100 + n, 200))) for n in range(500)
    )


@pytest.mark.parametrize(("seed", "names"), [("1", "abcd"), ("2", "cadb")])
def test_routers_agree_whatever_their_hash_seed_and_replica_order(seed, names):
    program = f"from tests.core.scheduling.test_placement import choices; print(choices({names!r}))"
    env = os.environ | {"PYTHONHASHSEED": seed}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed.strip() == choices("dbca")


def test_a_router_that_restarts_sends_prompts_where_they_went_before():
    prompts = [key((n, 500)) for n in range(500)]
    before, after = Harness(), Harness()
    assert [before.serve(p) for p in prompts] == [after.serve(p) for p in prompts[::-1]][::-1]


def test_a_fifth_replica_takes_a_fifth_of_the_homes_and_moves_no_others():
    four, five = Harness(), Harness("abcde")
    pairs = [(four.serve(key((n, 500))), five.serve(key((n, 500)))) for n in range(2000)]
    moved = [new for old, new in pairs if old != new]
    assert set(moved) == {"e"} and 320 < len(moved) < 480


def test_a_new_replica_gets_new_chats_but_is_not_flooded_and_old_chats_stay():
    fleet = Harness()
    homes = [fleet.serve(turn(chat, 2)) for chat in range(100)]
    for chat in range(100, 140):
        fleet.start(turn(chat, 0))
    fleet.pool.add("e", 10**7)
    assert [fleet.serve(turn(chat, 3)) for chat in range(100)] == homes
    new = [fleet.send(turn(chat, 0)).replica.name for chat in range(200, 260)]
    assert 5 < new.count("e") < 30


def test_one_long_conversation_is_not_a_popular_prefix():
    fleet = Harness()
    assert len({fleet.serve(turn(0, number)) for number in range(100)}) == 1
    assert fleet.pool.popularity.along(turn(0, 1).path()) == [(0, 0.0)]


def test_each_choice_gives_its_reason():
    fleet, prompt = Harness("ab"), key((1, 640))
    first = fleet.start(prompt)
    assert first.choice.reason is Reason.HOME
    assert fleet.send(prompt).choice.reason is Reason.CACHED
    assert fleet.send(None).choice.reason is Reason.UNKEYED
    assert fleet.send(None, pinned="b").choice.reason is Reason.PINNED
    busy = Harness("ab")
    busy.send(key((2, 50_000)), on=first.replica.name)
    assert busy.send(prompt).choice.reason is Reason.BALANCED


def test_a_request_that_leaves_its_prefix_under_overload_is_said_to_have_spilled():
    fleet, prompt = Harness("ab", slots=1), key((1, 128))
    holder = fleet.arrive(FLOOD, prompt).replica
    fleet.arrive(QUIET, key((2, 128)))
    assert fleet.arrive(FLOOD, prompt) is None
    lease = fleet.finish(at=1)
    assert lease.replica is not holder
    assert (lease.choice.reason, lease.choice.most_cached) == (Reason.SPILLED, 128)


@pytest.mark.parametrize(
    ("policy", "names"), [(Policy.ROUND_ROBIN, "bcab"), (Policy.LEAST_LOAD, "bcbb")]
)
def test_the_plain_policies_ignore_the_prompt(policy, names):
    fleet = Harness("abc", policy=policy)
    fleet.start(key((1, 640)))
    assert "".join(fleet.serve(key((1, 640))) for _ in range(4)) == names
    assert len(fleet.pool.index) == 0


def test_load_from_routers_that_say_nothing_is_avoided():
    fleet = Harness("ab")
    home = fleet.serve(key((1, 40), opening_after=1))
    fleet = Harness("ab")
    fleet.pool.take_report(home, RankLoad(num_running_reqs=200))
    fleet.pool.update_estimates()
    assert fleet.pool.estimates.external_share == 1
    assert fleet.serve(key((1, 40), opening_after=1)) != home


def test_in_a_large_fleet_an_idle_replica_is_found_wherever_it_hashes():
    names = [f"r{number}" for number in range(40)]
    for idle in names[::7]:
        fleet = Harness(names)
        fleet.pool.take_peer_loads({name: (30, 0) for name in names if name != idle}, 0)
        assert fleet.serve(key((1, 640))) == idle


def test_each_replica_is_matched_with_the_tokens_that_it_makes():
    fleet = Harness("abc")
    fleet.pool.update("c", True, Capabilities(rendering="new"))
    common, odd = key((1, 640)), key((2, 640))
    fleet.serve(common, on="c", other_keys={"new": odd})
    assert (fleet.held(odd, "c"), fleet.held(common, "c")) == (640, 0)
    again = fleet.send(common, other_keys={"new": odd})
    assert (again.replica.name, again.choice.cached, again.key) == ("c", 640, odd)


def test_a_popular_opening_counts_as_cached_on_all_its_homes():
    fleet = Harness()
    for number in range(100):
        fleet.serve(key((0, 1020), (number + 1, 300), opening_after=1), on="a")
    others = [key((0, 1020), (number + 200, 300), opening_after=1) for number in range(40)]
    assert {fleet.serve(each) for each in others} == set("abcd")
