"""Routers that reach different nodes of one Redis cluster."""

import pytest

from tests.support import until

pytestmark = [pytest.mark.redis, pytest.mark.slow]


async def test_routers_on_different_nodes_of_a_cluster_share_news_and_schemas(bed, cluster_nodes):
    replicas = await bed.replicas()
    routers = [await bed.router(replicas, redis_url=node.url) for node in cluster_nodes]
    await until(lambda: all(router.metric("peer_routers") == 2 for router in routers))
    assert (await routers[0].admin.post({"type": "integer"}, "/v1/schemas/count")).status == 201
    for router in routers:
        assert (await router.get("/v1/schemas/count/1")).status == 200
