"""Isolated tenants on the routes where not every engine takes a salt."""

import asyncio
import json

import pytest

from stoker.prompts.keyer import partition_of
from stoker.wire.apis import Shape
from tests.support import as_tenant, inference, request_for, text, until

MESSAGES, EMBEDDINGS = "/v1/messages", "/v1/embeddings"
NEW, NO_CACHE = {"version": "1.0.1"}, {"disable_radix_cache": True}


@pytest.mark.parametrize(
    ("path", "engines", "status"),
    [
        (MESSAGES, [NEW], 200),
        (MESSAGES, [NO_CACHE], 200),
        (MESSAGES, [{"version": "0.5.23"}], 403),
        (MESSAGES, [{"version": "0.0.0.dev0"}], 403),
        (MESSAGES, [NEW, {"version": "0.5.23"}], 403),
        (EMBEDDINGS, [NO_CACHE], 200),
        (EMBEDDINGS, [NEW], 403),
        (EMBEDDINGS, [NO_CACHE, NEW], 403),
    ],
)
async def test_it_is_served_only_where_every_replica_keeps_it_apart(bed, path, engines, status):
    replicas = [(await bed.replicas(server_info=info))[0] for info in engines]
    served = await bed.router(replicas, isolate_tenants=True)
    reply = await served.post(request_for(path), path)
    assert (reply.status, any(map(inference, replicas))) == (status, status == 200)
    assert status == 200 or "--disable-radix-cache" in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "shape", "info"),
    [(MESSAGES, Shape.MESSAGES, NEW), (EMBEDDINGS, Shape.EMBEDDING, NO_CACHE)],
)
async def test_the_router_itself_does_not_tell_what_another_tenant_sent(bed, path, shape, info):
    replicas = await bed.replicas(2, server_info=info)
    served, body = await bed.router(replicas, isolate_tenants=True), request_for(path, text(1, 300))
    replies = [await served.post(body, path, **as_tenant(key)) for key in "ab"]
    assert "cached" not in [reply.headers["x-stoker-reason"] for reply in replies]
    sent = [json.loads(request.body) for replica in replicas for request in inference(replica)]
    # What is learned for warming, and compared to explain misses, goes by this.
    assert len({partition_of(shape, fields, "").salt for fields in sent} - {""}) == 2


async def test_a_retry_does_not_go_to_a_replica_that_joined_since_and_cannot(bed):
    (first,), (old,) = await bed.replicas(server_info=NEW), await bed.replicas()
    served = await bed.router([first], isolate_tenants=True)
    first.faults.hang = True
    waiting = asyncio.create_task(served.post(request_for(MESSAGES), MESSAGES))
    await until(lambda: inference(first))
    await served.admin.post({"url": old.url}, "/workers")
    await until(lambda: old.url in served.usable)
    await first.stop()
    assert ((await waiting).status, inference(old), served.in_flight) == (403, [], 0)
