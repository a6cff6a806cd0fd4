"""A router and the real API server. The pods are objects, with simulated replicas behind them."""

import asyncio
import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from kubernetes.aio.config import incluster_config

from tests.cluster.relay import relayed
from tests.cluster.support import pod_object
from tests.support import chat, until


@pytest.fixture
def discovering(bed, space, port):
    async def start(**settings):
        return await bed.router(
            (),
            service_discovery=True,
            selector=("app=engine",),
            service_discovery_namespace=space.name,
            service_discovery_port=port,
            **settings,
        )

    return start


async def test_a_router_is_ready_without_pods_or_redis_and_serves_when_one_comes(
    discovering, space, engine_at
):
    served = await discovering(redis_url="redis://127.0.0.1:1")
    assert (await served.post(chat())).status == 503
    await engine_at("::1")
    await space.add_pod(
        "follower", "::1", labels={"app": "engine", "leaderworkerset.sigs.k8s.io/worker-index": "1"}
    )
    await space.add_pod("stranger", "::1", labels={"app": "other"})
    await space.add_pod("six", "::1")
    await until(lambda: served.usable)
    assert list(served.router.fleet.monitors) == ["six"]
    assert (await served.post(chat())).replica == "six"


async def test_a_model_whose_only_pod_is_pending_is_unavailable_and_not_unknown(
    discovering, space, engine_at
):
    await engine_at("127.0.0.2")
    await space.add_pod("a", "127.0.0.2")
    await space.add_pod("pending", None)
    served = await discovering()
    await until(lambda: served.usable)
    reply = await served.post(chat(model="other"))
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    await space.kubectl("delete", "pod", "pending")
    await until(lambda: not served.router.fleet.has_pending_pods)
    assert (await served.post(chat(model="other"))).status == 404


@pytest.mark.parametrize("change", ["no address", "unready", "relabelled", "terminating"])
async def test_a_changed_pod_gets_no_new_request_and_finishes_its_streams(
    discovering, space, engine_at, change
):
    replica = await engine_at("127.0.0.2")
    await space.add_pod("a", "127.0.0.2", finalizers=["example.com/hold"])
    served = await discovering()
    replica.faults.pause_after = 1
    stream = asyncio.create_task(served.post(chat(stream=True, max_tokens=50)))
    await until(lambda: replica.generations)
    await {
        "no address": lambda: space.set_status("a", None),
        "unready": lambda: space.set_status("a", "127.0.0.2", ready=False),
        "relabelled": lambda: space.kubectl("label", "pod", "a", "app=other", "--overwrite"),
        "terminating": lambda: space.kubectl("delete", "pod", "a", "--wait=false"),
    }[change]()
    await until(lambda: not served.usable)
    assert (await served.post(chat())).status == 503
    replica.resume()
    assert (await stream).events[-1]["choices"][0]["finish_reason"] == "length"
    await space.kubectl("patch", "pod", "a", "-p", '{"metadata":{"finalizers":null}}')


async def test_a_gate_that_nobody_opens_keeps_a_pod_out_only_while_another_serves_and_for_a_time(
    discovering, space, engine_at
):
    for name, address in (("warm", "127.0.0.2"), ("cold", "127.0.0.3")):
        await engine_at(address)
        await space.add_pod(name, address, ready=name == "warm", gated=True)
    served = await discovering()
    await until(lambda: served.usable == {"warm"})
    await space.set_status("cold", "127.0.0.3", ready=False, since="2020-01-01T00:00:00Z")
    await until(lambda: served.usable == {"warm", "cold"})
    await space.set_status("cold", "127.0.0.3", ready=False)
    await until(lambda: served.usable == {"warm"})
    await space.kubectl("delete", "pod", "warm")
    await until(lambda: served.usable == {"cold"})


async def test_a_pod_that_has_just_turned_ready_takes_over_without_a_gap(
    discovering, space, engine_at
):
    await engine_at("127.0.0.2")
    await space.add_pod("old", "127.0.0.2")
    await space.apply(pod_object("new"))
    await space.set_status("new", "127.0.0.3", ready=False)
    served = await discovering(health_check_interval_secs=3600)
    await engine_at("127.0.0.3")
    await space.set_status("new", "127.0.0.3")
    await space.kubectl("delete", "pod", "old")
    await until(lambda: "old" not in served.usable)
    assert (await served.post(chat())).replica == "new"


async def test_demand_is_counted_for_each_pool(discovering, space, engine_at):
    replica = await engine_at("127.0.0.2")
    await space.add_pod("a", "127.0.0.2", labels={"app": "engine", "stoker.dev/pool": "big"})
    served = await discovering()
    replica.faults.pause_after = 0
    requests = asyncio.gather(*(served.post(chat()) for _ in range(20)))
    await until(lambda: 1 < served.metric("demand_requests", pool="big") <= 20)
    replica.resume()
    await requests


async def test_a_deletion_is_seen_whatever_befalls_the_watch(
    discovering, space, engine_at, tmp_path, monkeypatch
):
    monkeypatch.setattr("stoker.kube.informer.RELIST_SECONDS", 2)
    await engine_at("127.0.0.2")
    faults = ["drop", "mute", "gone", "down"]
    for name in ("stays", *faults):
        await space.add_pod(name, "127.0.0.2")
    async with relayed(tmp_path) as relay:
        with monkeypatch.context() as patch:
            patch.setenv("KUBECONFIG", str(relay.kubeconfig))
            served = await discovering()
        for relay.mode in faults[:-1]:
            await space.kubectl("delete", "pod", relay.mode)
            await until(lambda: relay.mode not in served.usable)
        relay.mode = "down"
        await space.kubectl("delete", "pod", "down")
        assert served.usable == {"stays", "down"}
        assert (await served.post(chat())).status == 200
        relay.mode = "pass"
        await until(lambda: served.usable == {"stays"})


async def test_a_rotated_service_account_token_is_picked_up(
    discovering, space, engine_at, tmp_path, monkeypatch, caplog
):
    class Later(datetime):
        """Each look at the clock finds the client's copy of the token due for reading."""

        looks = 0

        @classmethod
        def now(cls):
            cls.looks += 1
            return datetime.now() + timedelta(minutes=2 * cls.looks)

    for name in ("old", "new"):
        await space.kubectl("create", "serviceaccount", name)
    await space.kubectl("create", "role", "pods", "--verb=list,watch", "--resource=pods")
    await space.kubectl(
        "create", "rolebinding", "pods", "--role=pods", f"--serviceaccount={space.name}:new"
    )
    token = tmp_path / "token"
    token.write_text((await space.kubectl("create", "token", "old")).strip())
    (tmp_path / "namespace").write_text(space.name)
    shutil.copy(Path(os.environ["KUBECONFIG"]).with_name("ca.crt"), tmp_path)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setattr(
        incluster_config, "datetime", type("Clock", (), {"datetime": Later, "timedelta": timedelta})
    )
    await engine_at("127.0.0.2")
    await space.apply(pod_object("a"))
    await space.set_status("a", "127.0.0.2")
    with monkeypatch.context() as patch:
        patch.delenv("KUBECONFIG")
        patch.setenv("KUBERNETES_SERVICE_HOST", os.environ["BED_NODE_IP"])
        patch.setenv("KUBERNETES_SERVICE_PORT", "6443")
        served = await discovering(wait=False)
    await until(lambda: "answered 403" in caplog.text)
    assert (await served.admin.get("/readyz")).status == 503
    token.write_text((await space.kubectl("create", "token", "new")).strip())
    await until(lambda: served.usable == {"a"})
