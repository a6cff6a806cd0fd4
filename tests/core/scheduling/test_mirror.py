from stoker.scheduling.mirror import CacheMirror
from stoker.wire.kv_events import BlockRemoved, BlockStored
from tests.core.scheduling.support import Harness, key


def test_a_block_is_gone_only_when_its_last_tier_drops_it():
    fleet = Harness("a")
    mirror = CacheMirror(fleet.pool.index, fleet.pool.replicas["a"], "m")
    mirror.apply([BlockStored([1, 2], None, [7] * 128, 64, tier) for tier in ("GPU", "CPU")])
    held = []
    for tier in ("GPU", "CPU"):
        mirror.apply([BlockRemoved([2], tier)])
        held.append(fleet.held(key((7, 128)), "a"))
    assert held == [128, 64]


def test_following_events_takes_bounded_memory():
    pool = Harness("a", max_index_blocks=500).pool
    mirror = CacheMirror(pool.index, pool.replicas["a"], "m")
    mirror.budget = 500
    for n in range(1000):
        mirror.apply([BlockStored([*range(128 * n, 128 * n + 128)], None, [n] * 128, 1)])
    assert 500 < len(mirror) <= 1000 and len(mirror._run_of) <= 500 and len(pool.index) == 500
