import asyncio
import signal

import pytest

from stoker.wire.apis import Shape
from tests.support import MODEL, chat, text, until

pytestmark = pytest.mark.redis


@pytest.fixture
async def pair(bed, redis):
    replicas = await bed.replicas(4)
    routers = [await bed.router(replicas, redis_url=redis.url) for _ in range(2)]
    await until(lambda: all(router.metric("peer_routers") == 1 for router in routers))
    return *routers, replicas


def holder(served, keyer, body):
    replicas = served.pool.replicas.values()
    tokens, bits = served.pool.index.match(
        keyer.key(Shape.CHAT, body, MODEL), sum(r.bit for r in replicas)
    )[0]
    return [replica.name for replica in replicas if tokens > 100 and replica.bit & bits]


async def test_routers_share_placements_and_load(pair, keyer):
    one, other, replicas = pair
    for replica in replicas:
        replica.faults.pause_after = 0
    request = asyncio.create_task(one.post(body := chat(text(1, 300), stream=True)))
    (name,) = await until(lambda: holder(other, keyer, body))
    seen = other.pool.replicas[name]
    await until(lambda: seen.in_flight == 1 and seen.queued_tokens > 300)
    assert not len(other.pool.index)  # its blocks are only reserved, as it may still be refused
    for replica in replicas:
        replica.resume()
    assert (await request).replica == name
    await until(lambda: len(other.pool.index))
    await until(lambda: (seen.in_flight, seen.queued_tokens) == (0, 0))


async def test_a_new_router_catches_up_on_placements_and_shares(bed, redis, pair, keyer):
    one, _, replicas = pair
    bodies = [chat(text(n, 200), system=text("hot", 200)) for n in range(60)]
    names = [(await one.post(body)).replica for body in bodies]
    late = await bed.router(replicas, redis_url=redis.url)
    await until(
        lambda: [holder(late, keyer, body) for body in bodies] == [[name] for name in names]
    )
    path = keyer.key(Shape.CHAT, bodies[0], MODEL).path()
    assert late.pool.popularity.along(path) == one.pool.popularity.along(path)


@pytest.mark.parametrize("fault", ["frozen", "killed"])
async def test_without_redis_nothing_fails_and_sharing_resumes_with_it(
    bed, redis, pair, fault, keyer
):
    one, other, replicas = pair
    if fault == "frozen":
        redis.process.child.send_signal(signal.SIGSTOP)
    else:
        await asyncio.to_thread(redis.process.kill)
    started_meanwhile = await bed.router(replicas, redis_url=redis.url)
    for seed in range(10):
        replies = [
            await router.post(chat(text(seed, 300))) for router in (one, other, started_meanwhile)
        ]
        assert {(reply.status, reply.replica) for reply in replies} == {(200, replies[0].replica)}
    await until(lambda: one.metric("peer_routers") == 0)
    await one.post(missed := chat(text("missed", 300)))
    if fault == "frozen":
        redis.process.child.send_signal(signal.SIGCONT)
    else:
        await asyncio.to_thread(redis.start)
    await until(lambda: one.metric("peer_routers") == 2)
    await until(lambda: holder(other, keyer, missed))


async def test_the_load_of_a_router_that_died_is_forgotten(pair):
    one, other, replicas = pair
    for replica in replicas:
        replica.faults.hang = True
    request = asyncio.create_task(one.post(chat()))
    await until(lambda: sum(replica.in_flight for replica in other.pool.replicas.values()) == 1)
    await one.router._tasks.stop()
    await until(lambda: sum(replica.in_flight for replica in other.pool.replicas.values()) == 0)
    request.cancel()
