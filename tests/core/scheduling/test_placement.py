import os
import random
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.prompts.blocks import Key, depth_of, extend, opening_at, pack, start_chain, tokens_in
from stoker.scheduling.homes import home_count
from stoker.scheduling.index import CacheIndex
from stoker.scheduling.mirror import CacheMirror
from stoker.scheduling.placer import Placer
from stoker.scheduling.popularity import Shares
from stoker.wire.kv_events import BlockRemoved, BlockStored
from stoker.wire.usage import Usage


def key(*parts, opening_after=None):
    """Each part is a token and how often it repeats."""
    chain, blocks, opening = start_chain("m"), [], None
    for number, (token, length) in enumerate(parts, 1):
        chain, more = extend(chain, pack([token]) * length)
        blocks += more
        opening = opening_at(chain) if number == opening_after else opening
    return Key(sum(length for _, length in parts), blocks, opening)


def fleet(names="abcd", capacity=10**7, **options):
    placer = Placer(**options)
    for name in names:
        placer.add(name, capacity)
    return placer


def serve(placer, prompt):
    placer.finish(placement := placer.place(prompt, 0))
    return placement.replica.name


def turn(chat, number):
    return key((0, 6000), (chat + 1, 30), (chat + 1, 150 * number), opening_after=2)


@pytest.mark.parametrize(("share", "homes"), [(0.01, 1), (0.0625, 1), (0.07, 2), (0.2, 4), (1, 8)])
def test_a_prefix_has_homes_in_proportion_to_its_share(share, homes):
    assert home_count(share, 8) == homes


def test_chats_with_one_system_prompt_spread_and_each_stays_on_one_replica():
    placer = fleet()
    places = [{serve(placer, turn(chat, number)) for number in range(5)} for chat in range(200)]
    assert all(len(place) == 1 for place in places)
    counts = Counter(place.pop() for place in places)
    assert len(counts) == 4 and min(counts.values()) >= 25


def test_a_hot_prompt_spills_in_a_stable_order_but_only_under_load():
    def hold_open(placer):
        names = []
        for _ in range(64):
            placer.first_token(placement := placer.place(key((1, 2000)), 0), 0)
            names.append(placement.replica.name)
        return names

    names = hold_open(fleet())
    assert names == hold_open(fleet("dcba"))
    assert len(set(names)) == 4 and max(Counter(names).values()) <= 24
    for token in range(8):
        placer = fleet()
        assert len({serve(placer, key((token, 2000))) for _ in range(64)}) == 1


def choices(names):
    placer, chance = fleet(names), random.Random(0)
    return "".join(
        serve(placer, key((chance.randrange(40), 500), (100 + n, 200))) for n in range(500)
    )


@pytest.mark.parametrize(("seed", "names"), [("1", "abcd"), ("2", "cadb")])
def test_routers_agree_whatever_their_hash_seed_and_replica_order(seed, names):
    program = f"from tests.core.scheduling.test_placement import choices; print(choices({names!r}))"
    env = os.environ | {"PYTHONHASHSEED": seed}
    assert subprocess.check_output(
        [sys.executable, "-c", program], env=env, text=True
    ).strip() == choices("dbca")


def test_a_router_that_restarts_sends_prompts_where_they_went_before():
    prompts = [key((n, 500)) for n in range(500)]
    before, after = fleet(), fleet()
    assert [serve(before, p) for p in prompts] == [serve(after, p) for p in prompts[::-1]][::-1]


def test_a_fifth_replica_takes_a_fifth_of_the_homes_and_moves_no_others():
    four, five = fleet(), fleet("abcde")
    pairs = [(serve(four, key((n, 500))), serve(five, key((n, 500)))) for n in range(2000)]
    moved = [new for old, new in pairs if old != new]
    assert set(moved) == {"e"} and 320 < len(moved) < 480


def test_a_new_replica_gets_new_chats_but_is_not_flooded_and_old_chats_stay():
    placer = fleet()
    homes = [serve(placer, turn(chat, 2)) for chat in range(100)]
    for chat in range(100, 140):
        placer.first_token(placer.place(turn(chat, 0), 0), 0)
    placer.add("e", 10**7)
    assert [serve(placer, turn(chat, 3)) for chat in range(100)] == homes
    new = [placer.place(turn(chat, 0), 0).replica.name for chat in range(200, 260)]
    assert 5 < new.count("e") < 30


def test_the_index_has_one_cap_however_many_replicas_come_and_go():
    placer, chance = fleet(max_blocks=2000), random.Random(0)
    for n in range(3000):
        serve(placer, Key(tokens_in(40), [chance.getrandbits(64) for _ in range(40)]))
        if n % 100 == 0:
            placer.add(f"new-{n}", 10**7)
        if n % 300 == 0:
            placer.remove(next(iter(placer.replicas)))
        assert len(placer.index._holders) <= len(placer.index) <= 2000
    assert len(placer.index) > 1000
    assert len(placer.shares._counts) <= 40 * placer.shares.window


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(64, 3000)), min_size=1))
def test_the_index_knows_the_longest_prefix_on_each_replica(sent):
    index = CacheIndex()
    bits = [index.add_replica(10**9) for _ in range(3)]
    for replica, token, length in sent:
        index.record(bits[replica], key((token, length)))
    found = index.match(key((0, 3000)), sum(bits))
    for replica, bit in enumerate(bits):
        longest = max((n for r, token, n in sent if (r, token) == (replica, 0)), default=0)
        assert [held for held, group in found if group & bit] == [tokens_in(depth_of(longest))]


def test_a_miss_that_the_engine_reports_drops_what_is_older():
    placer = fleet("a")
    for n in range(20):
        serve(placer, key((n, 1024)))
    placement = placer.place(key((5, 1024)), 0)
    assert placement.predicted == 1024
    placer.finish(placement, Usage(1024, 0, 1))
    assert [placer.place(key((n, 1024)), 0).predicted for n in (4, 6)] == [0, 1024]


def test_a_share_survives_a_dip_but_not_a_long_absence():
    shares, tips = Shares(), iter(range(10, 10**6))

    def window_with(hot):
        for n in range(shares.window):
            shares.observe([1 if n < hot * shares.window else next(tips), next(tips)], 128)
        return shares.along([1])[0][1]

    assert [window_with(0.5), window_with(0.4), window_with(0)] == [0.5, 0.5, 0.25]
    assert [window_with(0) for _ in range(5)][-1] == 0


def test_one_long_conversation_is_not_a_popular_prefix():
    placer = fleet()
    assert len({serve(placer, turn(0, number)) for number in range(100)}) == 1
    assert placer.shares.along(turn(0, 1).path()) == [(0, 0.0)]


def test_a_block_is_gone_only_when_its_last_tier_drops_it():
    placer = fleet("a")
    mirror = CacheMirror(placer.index, replica := placer.replicas["a"], "m")
    mirror.apply([BlockStored([1, 2], None, [7] * 128, 64, tier) for tier in ("GPU", "CPU")])
    held = []
    for tier in ("GPU", "CPU"):
        mirror.apply([BlockRemoved([2], tier)])
        held.append(placer.index.match(key((7, 128)), replica.bit)[0][0])
    assert held == [128, 64]


def test_following_events_takes_bounded_memory():
    placer = fleet("a", max_blocks=500)
    mirror = CacheMirror(placer.index, placer.replicas["a"], "m")
    mirror.budget = 500
    for n in range(1000):
        mirror.apply([BlockStored([*range(128 * n, 128 * n + 128)], None, [n] * 128, 1)])
    assert 500 < len(mirror) <= 1000 and len(mirror._run_of) <= 500 and len(placer.index) == 500
