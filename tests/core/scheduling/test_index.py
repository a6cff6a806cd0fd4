import random

from hypothesis import given
from hypothesis import strategies as st

from stoker.prompts.blocks import Key, depth_of, tokens_in
from stoker.scheduling.index import CacheIndex
from tests.core.scheduling.support import Harness, key


def test_the_index_has_one_cap_however_many_replicas_come_and_go():
    fleet, chance = Harness(max_index_blocks=2000), random.Random(0)
    pool = fleet.pool
    for n in range(3000):
        fleet.serve(Key(tokens_in(40), [chance.getrandbits(64) for _ in range(40)]))
        if n % 100 == 0:
            pool.add(f"new-{n}", 10**7)
        if n % 300 == 0:
            pool.remove(next(iter(pool.replicas)))
        assert len(pool.index._holders) <= len(pool.index) <= 2000
    assert len(pool.index) > 1000
    assert len(pool.popularity._counts) <= 40 * pool.popularity.window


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


def test_pressure_is_higher_where_fresher_tokens_would_be_evicted():
    index = CacheIndex()
    calm, busy, empty = (index.add_replica(size) for size in (4096, 4096, 10**6))
    for n in range(40):
        index.record(calm if n < 4 else busy, key((n, 1024)))
    index.measure_horizon()
    assert [index.pressure(bit, 100) for bit in (calm, busy, empty)] == [0.5, 4, 0]


def test_a_cache_that_evicts_is_full_though_its_whole_blocks_do_not_fill_it():
    index = CacheIndex()
    bit, prompts = index.add_replica(1200), [key((n, 165)) for n in range(8)]
    for prompt in prompts[:7]:
        index.record(bit, prompt)
        index.store(bit, prompt.blocks, 0)
    index.measure_horizon()
    index.evict(bit, [])  # a page has only moved to a slower tier
    assert index.pressure(bit, 165) == 0
    index.record(bit, prompts[7])  # its events come later
    index.evict(bit, prompts[0].blocks)
    index.store(bit, prompts[7].blocks, 0)
    assert index.pressure(bit, 100) == 1
    for prompt in prompts[1:4]:  # a burst of running requests takes their room for a while
        index.evict(bit, prompt.blocks)
    assert index.pressure(bit, 300) == 0
