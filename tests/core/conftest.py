import shutil

import pytest

from tests.conftest import unavailable
from tests.core.runtime.redis_cluster import call, redis_cluster


@pytest.fixture(scope="session")
def _cluster_nodes(tmp_path_factory):
    if not shutil.which("redis-server"):
        unavailable("redis-server is not on PATH")
    with redis_cluster(tmp_path_factory.mktemp("redis"), 3) as nodes:
        yield nodes


@pytest.fixture
def cluster_nodes(_cluster_nodes):
    """An empty Redis cluster of three primaries."""
    for node in _cluster_nodes:
        call(node, "FLUSHALL")
    return _cluster_nodes


@pytest.fixture(params=["plain", "cluster"])
def any_redis(request):
    """The servers of one Redis, in either mode."""
    if request.param == "plain":
        return [request.getfixturevalue("redis")]
    return request.getfixturevalue("cluster_nodes")
