"""One release's life under load, with simulated engines in real pods."""

import json

import pytest

from tests.cluster.release import POOL, SIMULATED, Release, gpus, losing_nothing
from tests.cluster.support import condition, soon
from tests.support import chat, until

pytestmark = pytest.mark.timeout(900)
WHY_FIRST = {"type": "object", "properties": {"why": {"type": "string"}, "answer": {"const": 1}}}


def pool(**values):
    return {"default": values}


def revision(number):
    return {"env": [{"name": "REVISION", "value": str(number)}]}


@pytest.fixture
async def install(space, engine_dir, tmp_path):
    releases = []

    async def install(program, replicas, **values):
        await gpus(replicas)
        release = Release(space, {"pools": pool(replicas=replicas, **SIMULATED)} | values, program)
        releases.append(release)
        await release.provide_volumes(engine_dir / "model", tmp_path)
        await release.install()
        return release

    yield install
    await releases[0].print_logs()
    await releases[0].helm("uninstall", "stoker", "--wait", "--ignore-not-found")
    await soon(lambda: _is_empty(space), 120)


async def _is_empty(space):
    return not await space.get("pods", "-l", "app.kubernetes.io/component!=test")


async def test_scaling_upgrades_and_rollbacks_lose_no_request(bed, space, install):
    release = await install("helm", 2)
    keys = await release.keys()
    async with losing_nothing(await release.client(bed)) as finished:
        await gpus(3)
        await release.upgrade(pools=pool(replicas=3))
        await until(lambda: finished[f"{POOL}-2"], 60)
        await release.upgrade(pools=pool(replicas=2))
        await release.has_ready("engine", 2)
        await gpus(2)

        async def uids():
            pods = await release.pods("engine") + await release.pods("router")
            return {p["metadata"]["uid"] for p in pods if "deletionTimestamp" not in p["metadata"]}

        before = await uids()
        await release.upgrade(pools=pool(**revision(2)), router=revision(2))
        assert before.isdisjoint(await uids())

        broken = {"image": {"tag": "missing"}}
        await release.upgrade(wait=False, pools=pool(**broken), **broken)

        async def is_stuck():
            return "ErrImageNeverPull" in json.dumps(await space.get("pod", f"{POOL}-1"))

        await soon(is_stuck, 120)
        await release.helm("rollback", "stoker", "--wait")
        await release.rolled_out()
        finished.clear()
        await until(lambda: len(finished) == 2, 60)
    assert await release.keys() == keys


async def test_serving_outlives_the_control_plane(bed, space, install):
    declared = {"schemas": [{"name": "answer", "version": 4, "text": json.dumps(WHY_FIRST)}]}
    release = await install("helm3", 1, registry=declared)
    client = await release.client(bed)
    admin = await release.client(bed, "stoker-admin", 29000, "admin-token")
    await release.helm("test", "stoker", "--logs")
    served = (await client.get("/v1/schemas/answer/4")).json["schema"]
    assert list(served["properties"]) == ["why", "answer"]
    assert (await admin.post({"type": "null"}, "/v1/schemas/by-hand")).status == 201
    exported = (await admin.get("/v1/export")).json

    async def is_identical():
        return (await admin.get("/v1/export")).json == exported

    async with losing_nothing(client):
        for component in ("operator", "redis"):
            await space.kubectl("delete", "pods", "-l", f"app.kubernetes.io/component={component}")
        await release.has_ready("redis", 1)
        await space.kubectl("rollout", "restart", "deployment/stoker-router")
        await release.rolled_out()
        await soon(is_identical)

    # One replica on one GPU; and a count that something else has set is kept.
    await release.upgrade(pools=pool(autoscaling={"kind": "external"}, **revision(2)))
    await space.kubectl("scale", "statefulset", POOL, "--replicas=5")
    await release.upgrade(wait=False, router={"service": {"annotations": {"a": "b"}}})
    assert (await space.get("statefulset", POOL))["spec"]["replicas"] == 5
    await space.kubectl("scale", "statefulset", POOL, "--replicas=1")

    await space.kubectl("scale", "deployment/stoker-operator", "--replicas=0")
    await release.has_ready("operator", 0)
    await space.kubectl("delete", "pods", "-l", "app.kubernetes.io/component=engine")

    async def serves():
        return (await client.post(chat())).status == 200

    await soon(serves, 120)
    assert condition(await space.get("pod", f"{POOL}-0"), "Ready")["status"] == "False"
