"""A router of this tree hears the release's recorded messages, and speaks as the release reads."""

import json
from collections import defaultdict
from contextlib import suppress

import msgspec
import pytest
from redis.asyncio import Redis

from tests.promises.release import RECORDED, holds, prompt, recorded
from tests.support import as_tenant, until

pytestmark = pytest.mark.redis

RECORDING = recorded("messages.json")
CHANNEL = RECORDING["messages"][0][0]


# The messages as the release declares them. It drops one that does not fit.
class Key(msgspec.Struct):
    tokens: int
    blocks: list[int]
    opening: tuple[int, int, int] | None = None


class News(msgspec.Struct, tag=True):
    router: str
    placed: list[tuple[tuple[str, str], Key]]
    loads: dict[tuple[str, str], tuple[int, int]]
    is_heartbeat: bool
    spent: dict[str, tuple[int, int]] = {}


class CatchUp(msgspec.Struct, tag=True):
    router: str


class Memory(msgspec.Struct, tag=True):
    model: str
    shares: dict[int, float] = {}
    caches: dict[str, tuple[list[int], list[int]]] = {}


class Warmed(msgspec.Struct, tag=True):
    replica: str
    prefixes: list[Key] = []
    grammars: list[str] = []


decode = msgspec.msgpack.Decoder(News | CatchUp | Memory | Warmed).decode


class Recording:
    """Plays the release's part on Redis, beside one router of this tree."""

    def __init__(self, redis, listener, replica):
        self.redis, self._listener, self._heard = redis, listener, defaultdict(list)
        self._published = set()
        old, new = RECORDING["replica"].encode(), replica.url.encode()
        assert len(old) == len(new)  # so the recorded bytes can be kept but for the address
        self._said = [bytes.fromhex(data).replace(old, new) for _, data in RECORDING["messages"]]

    def said(self, kind):
        return [data for data in self._said if isinstance(decode(data), kind)]

    async def say(self, messages, channel=CHANNEL):
        for data in messages:
            self._published.add(data)
            await self.redis.publish(channel, data)

    async def heard(self, kind):
        while message := await self._listener.get_message():
            if message["type"] == "pmessage" and message["data"] not in self._published:
                with suppress(msgspec.DecodeError):
                    self._heard[type(each := decode(message["data"]))].append(each)
        return self._heard[kind]


@pytest.fixture
async def upgrade(bed, redis):
    """Returns the release, the router, and a replica that the release has used."""

    async def start(replicas=2):
        replicas = await bed.replicas(replicas)
        client = await bed.enter_async_context(Redis.from_url(redis.url))
        listener = await bed.enter_async_context(client.pubsub())
        await listener.psubscribe(f"{CHANNEL}*")
        keys_file = str(RECORDED / "keys.yaml")
        served = await bed.router(replicas, redis_url=redis.url, keys_file=keys_file)
        await until(lambda: len(served.usable) == len(replicas))
        release = Recording(client, listener, replicas[0])
        await until(lambda: release.heard(News))
        return release, served, replicas[0]

    return start


async def shown(served, replica, field):
    (model,) = (await served.admin.get("/status.json")).json["models"]
    return next(each[field] for each in model["replicas"] if each["name"] == replica.url)


async def show_load(release, served, replica):
    """Once the load shows, everything said before it has been heard."""
    (busy, *_) = (m for m in release.said(News) if (1, 200) in decode(m).loads.values())
    unplaced = msgspec.structs.replace(decode(busy), placed=[], spent={}, is_heartbeat=True)
    for load in ((0, 0), (7, 0), (0, 0)):
        unplaced.loads = dict.fromkeys(unplaced.loads, load)

        async def is_shown(requests=load[0]):
            await release.say([msgspec.msgpack.encode(unplaced)])
            return await shown(served, replica, "requests") == requests

        await until(is_shown)


async def decision(served):
    reply = await served.post(prompt(9), "/generate", **as_tenant("secret"))
    return reply.replica, reply.headers["x-stoker-reason"]


async def test_its_placements_load_and_spending_are_heard(upgrade):
    release, served, replica = await upgrade()
    await release.say(release.said(News))
    await show_load(release, served, replica)
    assert served.metric("peer_routers") == 1
    assert (await served.post(prompt(9), "/generate", **as_tenant("sk-small"))).status == 429
    assert await decision(served) == (replica.url, "cached")


async def test_its_index_is_asked_for_and_taken(upgrade):
    release, served, replica = await upgrade()
    await release.say(release.said(News)[:1])
    (asking, *_) = await until(lambda: release.heard(CatchUp))
    await release.say(release.said(Memory), f"{CHANNEL}:{asking.router}")
    await show_load(release, served, replica)
    assert await decision(served) == (replica.url, "cached")


async def test_what_its_operator_warmed_is_heard(upgrade):
    release, served, replica = await upgrade()
    await release.say(release.said(Warmed))
    await show_load(release, served, replica)
    assert await shown(served, replica, "warmed_prefixes") == 2
    assert await decision(served) == (replica.url, "cached")


async def test_it_is_told_what_it_would_have_said_of_the_same_requests(upgrade):
    release, served, replica = await upgrade(replicas=1)
    for number in range(5):
        await served.post(prompt(number), "/generate", **as_tenant("sk-small"))
    expected = [placed for data in release.said(News) for placed in decode(data).placed]

    async def has_heard_it_all():
        updates = await release.heard(News)
        placed = [each for update in updates for each in update.placed]
        requests = sum(update.spent.get("small", (0, 0))[0] for update in updates)
        return (placed, requests) == (expected, 5)

    await until(has_heard_it_all)
    await release.say([msgspec.msgpack.encode(CatchUp("recorder"))])

    def index(snapshots):
        return {block for each in snapshots for block in each.caches.get(replica.url, [()])[0]}

    async def has_the_index():
        return index(await release.heard(Memory)) == index(map(decode, release.said(Memory)))

    await until(has_the_index)


async def test_a_push_is_stored_where_and_as_it_looks_for_it(upgrade):
    release, served, _ = await upgrade()
    record = recorded("export.json")["records"]["schemas/number"]
    await served.admin.post(record["versions"][0]["text"].encode(), "/v1/schemas/number?kind=regex")
    stored = await release.redis.hget("stoker:registry:v1:records", "schemas/number")
    assert holds(json.loads(stored), record)
    ((_, change),) = await release.redis.xrevrange("stoker:registry:v1:log", count=1)
    assert change[b"key"] == b"schemas/number"
