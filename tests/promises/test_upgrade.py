"""The release's own router, from the history, on one Redis with a router of this tree."""

import asyncio
from contextlib import ExitStack
from itertools import permutations

import pytest

from tests.promises.release import COMMIT, RECORDED, check_out, is_in_history, released_router
from tests.support import Http, as_tenant, chat, request_for, text, until

pytestmark = [pytest.mark.process, pytest.mark.redis]
SEARCH = as_tenant("sk-search-7f3a")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    if not is_in_history():
        pytest.skip(f"this checkout's history lacks {COMMIT}")
    return check_out(tmp_path_factory.mktemp("released"))


@pytest.fixture
async def routers(released, bed, redis):
    replicas, keys_file = await bed.replicas(3), str(RECORDED / "keys.yaml")
    new = await bed.router(replicas, redis_url=redis.url, keys_file=keys_file)
    urls = [replica.url for replica in replicas]
    flags = "--redis-url", redis.url, "--keys-file", keys_file, "--worker-urls", *urls
    with ExitStack() as stack:
        ports = await asyncio.to_thread(stack.enter_context, released_router(released, *flags))
        old, old.admin = (Http(bed.session, url) for url in ports)
        for router in (old, new):
            await until(lambda router=router: is_settled(router))
        yield old, new, replicas


async def status_of(router):
    return (await router.admin.get("/status.json")).json


async def is_settled(router):
    status = await status_of(router)
    return status["routers"] == 2 and not status["starting"]


async def has_in_flight(router, requests):
    (model,) = (await status_of(router))["models"]
    return sum(replica["requests"] for replica in model["replicas"]) == requests


async def shares_load_and_placements(one, other, replicas):
    for replica in replicas:
        replica.faults.pause_after = 0
    body = chat("hello", system=text(one.url, 400))
    request = asyncio.create_task(one.post(body | {"stream": True}, **SEARCH))
    await until(lambda: has_in_flight(other, 1))
    for replica in replicas:
        replica.resume()
    first = await request
    await until(lambda: has_in_flight(other, 0))
    second = await other.post(body, **SEARCH)
    assert (second.replica, second.headers["x-stoker-reason"]) == (first.replica, "cached")


async def shares_stored_responses(one, other):
    made = await one.post(request_for("/v1/responses"), "/v1/responses", **SEARCH)
    found = await other.get(f"/v1/responses/{made.json['id']}", **SEARCH)
    assert (found.status, found.replica) == (200, made.replica)


async def shares_the_registry(one, other):
    pushed = await one.admin.post({"type": "string", "title": one.url}, "/v1/schemas/a")
    assert pushed.status == 201

    async def is_there():
        found = await other.admin.get("/v1/schemas/a/latest")
        return found.json.get("digest") == pushed.json["digest"]

    await until(is_there)


async def test_each_knows_what_the_other_does(routers):
    *both, replicas = routers
    for one, other in permutations(both):
        await shares_load_and_placements(one, other, replicas)
        await shares_stored_responses(one, other)
        await shares_the_registry(one, other)
