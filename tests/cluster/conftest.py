import os
import subprocess
import uuid
from pathlib import Path

import pytest

from stoker_sim.ports import free_ports
from tests.cluster.scraping import prometheus
from tests.cluster.support import CHART, Space, run
from tests.conftest import unavailable
from tests.support import Http


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session", autouse=True)
def cluster():
    # The variable is set only inside the test cluster, so no other cluster is ever touched.
    if not os.environ.get("BED_NODE_IP"):
        unavailable("not inside the test cluster; run make cluster")
    for words in (["apply", "--server-side"], ["wait", "--for=condition=Established"]):
        subprocess.run(["kubectl", *words, "-f", CHART / "crds"], check=True)


@pytest.fixture
async def space():
    space = Space(f"test-{uuid.uuid4().hex[:8]}")
    await run("kubectl", "create", "namespace", space.name)
    await space.kubectl("wait", "--for=create", "serviceaccount/default")
    yield space
    print(await space.kubectl("get", "pods,sreg"))
    print(await space.kubectl("get", "events", "--field-selector=type=Warning,reason!=Unhealthy"))
    await run("kubectl", "delete", "namespace", space.name, "--wait=false")


@pytest.fixture
def scraper(bed, tmp_path_factory):
    with prometheus(folder := tmp_path_factory.mktemp("prometheus")) as url:
        server = Http(bed.session, url)
        server.folder = folder
        yield server


@pytest.fixture
def port():
    """The one port of all the test's pods, which differ in their loopback address."""
    return free_ports(1)[0]


@pytest.fixture
def engine_at(bed, port):
    async def start(address, **config):
        return (await bed.replicas(at=(port, address), **config))[0]

    return start
