"""An engine whose data-parallel ranks publish their KV events on several nodes."""

import json
from types import SimpleNamespace

import pytest

from stoker.kube.pods import read_pod
from stoker.wire.reports import ServerInfo
from stoker_router.fleet.discovery import Discovery
from stoker_sim.ports import free_ports
from tests.support import chat, text, until

TWO_NODES = {"dp_size": 2, "kv_events": True, "server_info": {"nnodes": 2}}


@pytest.mark.parametrize(
    ("nodes", "stages", "expected"),
    [
        (1, 1, [0, 0, 0, 0]),
        (2, 1, [0, 0, 1, 1]),
        (2, 2, [0, 0, 0, 0]),
        (4, 2, [0, 0, 1, 1]),
        (8, 1, [0, 2, 4, 6]),
    ],
)
def test_each_rank_publishes_on_its_node_of_the_first_stage(nodes, stages, expected):
    info = ServerInfo("m", attn_dp_size=4, nnodes=nodes, pp_size=stages)
    assert [info.node_of(rank) for rank in range(4)] == expected


def pod(name, ip, node):
    labels = {"leaderworkerset.sigs.k8s.io/worker-index": str(node)}
    status = {"podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]}
    return read_pod(json.dumps({"metadata": {"name": name, "labels": labels}, "status": status}))


async def test_a_rank_on_another_node_is_followed_at_its_pods_address(bed):
    (port,), event_ports = free_ports(1), tuple(free_ports(4, adjacent=True))
    _, second_node = [
        (await bed.replicas(at=(port, ip), event_ports=event_ports, **TWO_NODES))[0]
        for ip in ("127.0.0.2", "127.0.0.3")
    ]
    served = await bed.router(await bed.replicas(model="other"))
    settings = SimpleNamespace(selectors=[set()], service_discovery_port=port, warm_deadline_secs=0)
    fleet = served.router.fleet
    fleet.remove(*fleet.monitors)
    discovery = Discovery(SimpleNamespace(path=lambda *_: ""), settings, fleet)
    pods = pod("large-0", "127.0.0.2", 0), pod("large-0-1", "127.0.0.3", 1)
    discovery.pods.items = {each.name: each for each in pods}
    discovery._apply()

    async def is_heard():
        body = chat(text(len(second_node.received), 300), routed_dp_rank=1)
        await bed.direct(second_node).post(body)
        return sum(served.samples("kv_event_batches_total", kind="live", replica="large-0@1"))

    await until(is_heard)


async def test_a_rank_whose_node_has_no_known_address_is_not_followed(bed):
    served = await bed.router(await bed.replicas(**TWO_NODES))
    (monitor,) = served.router.fleet.monitors.values()
    assert [bool(each.follower) for each in monitor.model.endpoints.values()] == [True, False]
