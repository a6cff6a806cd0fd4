import asyncio
import random
from dataclasses import replace

import pytest

from stoker.wire.apis import Shape
from stoker_router.fleet.kv_follower import KvFollower
from tests.support import INSTANT, MODEL, chat, inference, text, until


def believed(served, keyer, body):
    key = keyer.key(Shape.CHAT, body, MODEL)
    return served.pool.index.match(key, next(iter(served.pool.replicas.values())).bit)[0][0]


@pytest.fixture
async def followed(bed, request):
    hardware = replace(INSTANT, cache_tokens=2000, page_size=getattr(request, "param", 16))
    (replica,) = await bed.replicas(kv_events=True, hardware=hardware)
    served = await bed.router([replica])
    direct = bed.direct(replica)

    async def is_live():
        await direct.post(chat(text(len(replica.received), 300)))
        return served.metric("kv_event_batches_total", kind="live")

    await until(is_live)
    return served, replica, direct


@pytest.mark.parametrize("followed", [1, 16, 256], indirect=True)
async def test_the_index_follows_what_others_store_and_evict(followed, keyer):
    served, _, direct = followed
    first, branch = (chat(text(seed, 300), system=text("shared", 333)) for seed in "ab")
    await direct.post(first)
    await direct.post(branch)
    await until(lambda: believed(served, keyer, branch) >= 512)
    await direct.post(chat(text("large", 1900)))
    await until(lambda: believed(served, keyer, branch) == 0)


async def test_a_gap_is_filled_from_the_replay_buffer(followed, keyer):
    served, replica, direct = followed
    replica.ranks[0].publisher.muted = True
    await direct.post(unheard := chat(text("a", 300)))
    replica.ranks[0].publisher.muted = False
    await direct.post(chat(text("b", 300)))
    await until(lambda: believed(served, keyer, unheard) == 256)
    assert served.metric("kv_event_batches_total", kind="lost") == 0


async def test_a_gap_that_cannot_be_filled_is_counted_and_survived(followed, keyer):
    served, replica, direct = followed
    publisher = replica.ranks[0].publisher
    publisher.muted = True
    await direct.post(chat(text("a", 300)))
    publisher.history.clear()
    publisher.muted = False
    await direct.post(heard := chat(text("b", 300)))
    await until(lambda: believed(served, keyer, heard) == 256)
    assert served.metric("kv_event_batches_total", kind="lost") >= 1


async def test_a_new_router_learns_the_cache_from_the_replay_buffer(bed, followed, keyer):
    _, replica, direct = followed
    await direct.post(body := chat(text("a", 300), cache_salt="team"))
    later = await bed.router([replica])
    await until(lambda: believed(later, keyer, body) == 256)
    assert believed(later, keyer, body | {"cache_salt": "other"}) == 0


async def test_a_flush_from_before_the_router_came_spares_what_it_has_placed(
    bed, followed, keyer, monkeypatch
):
    _, replica, direct = followed
    await direct.post(flushed := chat(text("a", 300)))
    await direct.post(None, "/flush_cache")
    await direct.post(kept := chat(text("b", 300)))
    placed, follow = asyncio.Event(), KvFollower.run

    async def follow_late(follower):
        await placed.wait()
        await follow(follower)

    monkeypatch.setattr(KvFollower, "run", follow_late)
    later = await bed.router([replica])
    await later.post(short := chat(text("c", 20)))  # less than a block, so no event restores it
    held = believed(later, keyer, short)
    placed.set()
    await until(lambda: believed(later, keyer, kept) == 256)
    assert believed(later, keyer, flushed) == 0
    assert believed(later, keyer, short) == held > 0


@pytest.mark.parametrize("how", ["flush", "restart"])
async def test_the_index_is_emptied_with_the_cache(followed, keyer, how):
    served, replica, direct = followed
    await served.post(before := chat(text("a", 300)))
    assert believed(served, keyer, before) >= 256
    if how == "flush":
        await direct.post(None, "/flush_cache")
    else:
        await replica.stop()
        await replica.start()

    sent = []

    async def follows_again():
        heard = any(believed(served, keyer, body) for body in sent[-5:])
        sent.append(chat(text(len(sent), 100)))
        await direct.post(sent[-1])
        return heard and not believed(served, keyer, before)

    await until(follows_again)


async def test_prompts_leave_a_cache_that_evicts_for_one_that_has_room(bed):
    pair = await bed.replicas(2, kv_events=True, hardware=replace(INSTANT, cache_tokens=1200))
    served = await bed.router(pair)
    first = served.pool.replicas[pair[0].url]
    fleet = served.pool.hash_group(served.pool.serving_bits)

    def is_at_home_on_the_first(body):
        digest = bed.keyer.key(Shape.CHAT, body, MODEL).path()[0]
        return fleet.preferred(digest)[0] == first.hash_point

    # Seven fit in one cache, and their whole blocks alone would let nine fit.
    bodies = (chat("?", system=text(seed, 150), max_tokens=1) for seed in range(100))
    bodies, chance = list(filter(is_at_home_on_the_first, bodies))[:9], random.Random(0)

    async def all_are_cached():
        chance.shuffle(bodies)
        return min([(await served.post(body)).cached for body in bodies]) > 150

    await until(all_are_cached)
    assert all(map(inference, pair))
