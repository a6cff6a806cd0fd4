"""The hot set on real Redis, plain and in cluster mode."""

import pytest

from stoker.hot.items import Heat, HotGrammar
from stoker.hot.store import HotStore
from stoker.runtime.redis import connect, disconnect
from tests.core.runtime.redis_cluster import call

pytestmark = [pytest.mark.redis, pytest.mark.slow]
ONE, TWO = HotGrammar("regex", "1"), HotGrammar("regex", "2")


@pytest.fixture
async def stores(any_redis):
    clients = [connect(node.url) for node in (any_redis[0], any_redis[-1])]
    yield [HotStore(client) for client in clients]
    for client in clients:
        await disconnect(client)


async def test_each_models_items_are_seen_through_any_server(stores):
    writer, reader = stores
    for scope in "abcdef":
        await writer.save(scope, {1: Heat(1), 2: Heat(2)}, {1: ONE, 2: TWO}, 60, 1000)
        assert await reader.load(scope) == [(TWO, Heat(2)), (ONE, Heat(1))]


@pytest.mark.parametrize(
    ("lost", "left"), [("items", []), ("heat", [(ONE, Heat())]), ("expiry", [])]
)
async def test_after_one_key_is_lost_no_text_stays_without_an_expiry(any_redis, stores, lost, left):
    store, _ = stores
    await store.save("a", {1: Heat(1)}, {1: ONE}, 60, 1000)
    for node in any_redis:
        for key in call(node, "KEYS", f"stoker:hot:v1:a:{lost}*"):
            call(node, "DEL", key)
    assert await store.load("a") == left
    assert sum(call(node, "DBSIZE") for node in any_redis) == 2 * len(left)
    assert await store.save("a", {1: Heat(1)}, {}, 60, 1000) == (set() if left else {1})
