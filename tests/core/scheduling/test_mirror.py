import random
import tracemalloc

import pytest

from stoker.prompts.blocks import pack, tokens_in
from stoker.scheduling.mirror import CacheMirror
from stoker.scheduling.traits import Traits
from stoker.wire.kv_events import BlockRemoved, BlockStored
from stoker_sim.radix import RadixCache
from tests.core.scheduling.support import Harness, key


class Followed(Harness):
    """One replica, whose cache is simulated and whose events reach the index."""

    def __init__(self, cache_tokens, page_size=1, traits=Traits(), **engine):  # noqa: B008
        super().__init__("")
        replica = self.pool.add("a", cache_tokens, traits=traits)
        self.mirror = CacheMirror(self.pool.index, replica, "m")
        self.engine = RadixCache(cache_tokens, page_size, publishes=True, **engine)

    def compute(self, *parts):
        self.engine.insert(b"".join(pack([token]) * length for token, length in parts))
        self.engine.shrink_to(self.engine.capacity)
        self.mirror.apply(self.engine.events[::-1])  # it evicts first
        self.engine.events.clear()

    def off_gpu(self, key):
        return self.pool.index.off_gpu(self.pool.replicas["a"].bit, key)


def test_a_block_is_gone_only_when_its_last_tier_drops_it():
    fleet, prompt = Followed(1000, traits=Traits(host_tokens=2000)), key((7, 128))
    seen = []
    for event in (
        BlockStored([1, 2], None, [7] * 128, 64),
        BlockStored([1, 2], None, [7] * 128, 64, "CPU_PINNED"),
        BlockRemoved([2]),
        BlockStored([2], 1, [7] * 64, 64),
        BlockRemoved([1, 2]),
        BlockRemoved([2], "CPU_PINNED"),
    ):
        fleet.mirror.apply([event])
        seen.append((fleet.held(prompt, "a"), fleet.off_gpu(prompt)))
    assert seen == [(128, 0), (128, 0), (128, 64), (128, 0), (128, 128), (64, 64)]


@pytest.mark.parametrize("bigrams", [False, True])
def test_a_pictures_pad_ids_spoil_neither_the_text_before_them_nor_the_batch(bigrams):
    fleet = Followed(10_000, image_token=9, bigrams=bigrams)
    fleet.engine.insert(pack([2]) * 200)
    fleet.compute((1, 128), (9, 300))
    assert [fleet.held(key((token, 128)), "a") for token in (1, 2)] == [128, 128]


def test_with_inexact_keys_the_index_still_spans_the_whole_cache():
    fleet = Followed(20 * 1024, page_size=16)
    for n in range(100):
        fleet.compute((n, 1024))
        fleet.serve(key((1000 + n, 1024)))
    held = [n for n in range(100) if fleet.held(key((1000 + n, 1024)), "a") == 1024]
    assert held == list(range(100 - len(held), 100)) and len(held) in (19, 20)


def test_what_no_event_names_does_not_outstay_what_the_engine_evicts():
    fleet = Followed(4096)
    fleet.serve(short := key((1, 20), opening_after=1))
    for n in range(2, 8):
        fleet.compute((n, 1100))
        fleet.serve(key((n, 1100)))
    assert fleet.held(short, "a") == 0


@pytest.mark.slow
def test_at_page_size_one_a_branch_off_any_cached_prompt_is_followed():
    fleet, chance = Followed(400_000), random.Random(0)
    fleet.mirror.budget //= 8  # as in a fleet of eight
    for n in range(390):
        fleet.compute((n, 1000))
    for n in range(0, 390, 30):
        branch = (n, chance.randrange(1, 1000)), (1000 + n, 600)
        fleet.compute(*branch)
        assert fleet.held(key(*branch), "a") == tokens_in(len(key(*branch).blocks))


def test_pages_after_an_unknown_one_are_left_out():
    fleet = Followed(10_000)
    fleet.mirror.apply([BlockStored([2], 1, [7] * 64, 64), BlockStored([3], 2, [7] * 64, 64)])
    assert len(fleet.pool.index) == 0
    fleet.mirror.apply(
        [BlockStored([1, 2], None, [7] * 128, 64), BlockStored([3], 2, [7] * 64, 64)]
    )
    assert fleet.held(key((7, 192)), "a") == 192


@pytest.mark.slow
def test_following_events_takes_bounded_memory():
    pool = Harness("a", max_index_blocks=500).pool
    mirror = CacheMirror(pool.index, pool.replicas["a"], "m")
    mirror.budget = 500
    tracemalloc.start()
    for n in range(1000):
        mirror.apply([BlockStored([*range(128 * n, 128 * n + 128)], None, [n] * 128, 1)])
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(pool.index) == 500 and taken < 500 * 1000
