"""The operator as a process, with the real API server and Redis. The pods are objects."""

import asyncio
import json
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml
from redis.asyncio import Redis

from stoker.kube.api import Kube
from stoker_bench.fleet import simulated_fleet
from stoker_bench.processes import STOKER, Process
from stoker_bench.registry import schema_text
from stoker_sim.ports import free_ports
from stoker_sim.server import ReplicaConfig
from tests.cluster.relay import relayed
from tests.cluster.support import (
    LABELS,
    ROOT,
    CommandError,
    condition,
    pod_object,
    pod_status,
    schema_registry,
    soon,
)
from tests.operator.warming.test_warming import grammars, prefix
from tests.support import MODEL, Http, chat, text, until

WHY_FIRST = {"type": "object", "properties": {"why": {"type": "string"}, "answer": {"const": "é"}}}
RECORDS = "stoker:registry:v1:records"


def entry(name="answer", version=1, schema=WHY_FIRST):
    return {"name": name, "version": version, "text": yaml.safe_dump(schema, sort_keys=False)}


@pytest.fixture
def operator(bed, space, redis):
    with ExitStack() as stack:

        def start(*flags, **env):
            (port,) = free_ports(1)
            where = "--namespace", space.name, "--redis-url", redis.url, "--prometheus-port", port
            process = stack.enter_context(
                Process("the operator", [*STOKER, "operator", *where, *flags], env)
            )
            stack.callback(lambda: print(process.output()))
            process.admin = Http(bed.session, f"http://127.0.0.1:{port}")
            return process

        yield start


async def reported(space, name, check=lambda status: True):
    async def look():
        found = await space.get("sreg", name)
        is_current = found["status"]["observedGeneration"] == found["metadata"]["generation"]
        return is_current and check(found["status"]) and found

    return await soon(look)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"selector": {}}, "name at least one label"),
        ({"schemas": [{"name": "a", "version": 1}]}, "give either text or configMap"),
        ({"schemas": [entry(), entry()]}, "duplicate"),
        ({"schemas": [entry("no spaces")]}, "should match"),
        ({"schemas": [entry() | {"text": WHY_FIRST}]}, "string"),
        ({"compatibility": "sideways"}, "Unsupported value"),
    ],
)
async def test_the_api_server_refuses_a_malformed_resource(space, spec, complaint):
    with pytest.raises(CommandError, match=f"(?i){complaint}"):
        await space.apply(schema_registry("bad", **spec))


async def test_resources_are_reconciled_and_what_is_wrong_is_reported(bed, space, redis, operator):
    served, _ = await bed.fleet(redis_url=redis.url)
    await served.admin.post({"type": "null"}, "/v1/schemas/by-hand")
    operator()
    await space.kubectl("apply", "-f", ROOT / "manifests/examples/schema-registry.yaml")
    await reported(space, "billing", lambda status: status["versions"] == 3)
    saved = "\ufeff\r\n" + entry()["text"].replace("\n", "\r\n")
    await space.apply(
        schema_registry(
            "other",
            schemas=[
                entry() | {"text": saved},
                entry(version=2, schema={"type": "string"}),
                entry("broken") | {"text": "{"},
                entry("invoice"),
                entry("by-hand"),
                {"name": "later", "version": 1, "configMap": {"name": "later", "key": "s"}},
            ],
        )
    )
    other = await reported(space, "other")
    assert [condition(other, kind)["status"] for kind in ("Ready", "Degraded")] == ["True", "True"]
    problems = other["status"]["problems"]
    causes = "not backward", "not valid JSON", "belongs to", "registered already", "ConfigMap later"
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 5

    async def has_events():
        return sorted(event["message"] for event in await space.get("events")) == sorted(problems)

    await soon(has_events)
    answer = (await served.get("/v1/schemas/answer/1")).json["schema"]
    assert list(answer["properties"]) == ["why", "answer"]
    assert (await served.get("/v1/schemas/by-hand/latest")).json["schema"] == {"type": "null"}
    refused = await served.admin.post({}, "/v1/schemas/invoice?compatibility=none")
    assert (refused.status, refused.json["error"]["code"]) == (409, "declared")

    await space.kubectl("create", "configmap", "later", "--from-literal=s={}")
    await space.kubectl("delete", "sreg", "billing")
    await reported(space, "other", lambda status: status["versions"] == 2)
    assert (await served.admin.post({}, "/v1/schemas/invoice?compatibility=none")).status == 201


async def test_drift_and_a_total_loss_are_repaired_and_an_edit_is_still_refused(
    space, redis, operator
):
    first = operator()
    await space.apply(schema_registry("team", schemas=[entry(), entry(version=3, schema={})]))
    await reported(space, "team", lambda status: status["versions"] == 2)
    async with await asyncio.to_thread(Redis.from_url, redis.url) as client:

        async def versions():
            return json.loads(await client.hget(RECORDS, "schemas/answer") or "{}").get("versions")

        async def restored():
            return await versions() == before

        before = await versions()
        stored = await client.hget(RECORDS, "schemas/answer")
        await client.hset(RECORDS, "schemas/answer", stored.replace(b"why", b"how"))
        await soon(restored)
        first.child.terminate()
        assert await asyncio.to_thread(first.child.wait) == 0
        await client.flushall()
        operator()
        await soon(restored)
        await space.apply(
            schema_registry("team", schemas=[entry(schema={}), entry(version=3, schema={})])
        )
        (problem,) = (await reported(space, "team"))["status"]["problems"]
        assert problem.endswith("a version never changes; declare this text as version 4")
        assert await restored()


async def test_a_gate_closes_on_a_restart_and_opens_only_for_the_new_container(
    bed, space, port, operator, engine_at
):
    replica, adopted = await engine_at("127.0.0.2"), await engine_at("127.0.0.3")
    declared = [{"name": "clerk", "version": 1, "text": prefix(text(1, 200))}]
    await space.apply(schema_registry("team", port=port, schemas=[entry()], prefixes=declared))
    await space.add_pod("adopted", "127.0.0.3")
    first = operator("--lease-secs", 2)
    await reported(space, "team", lambda status: status["warmPods"] == 1)
    assert grammars(adopted) == [(json.dumps(WHY_FIRST), None)]
    assert await space.gate("adopted") == {}
    await space.add_pod("a", "127.0.0.2", ready=False, gated=True)
    await space.gate_is("a", "True", message="restart 0: grammars: 1, prefixes: 1")

    replica.ranks[0].flush()
    replica.faults.pause_after = 0
    await space.set_status("a", "127.0.0.2", ready=False, restarts=1)
    await space.gate_is("a", "False", reason="Warming")
    await until(lambda: replica.generations)
    first.kill()
    operator("--lease-secs", 2)
    replica.resume()
    await space.gate_is("a", "True", message="restart 1: grammars: 1, prefixes: 1")
    assert (await bed.direct(replica).post(chat("first", text(1, 200)))).cached > 200
    pod = await space.get("pod", "a")
    assert [condition(pod, kind)["status"] for kind in ("Ready", "ContainersReady")] == [
        "False",
        "True",
    ]

    await space.apply(schema_registry("second", port=port, schemas=[entry("new", schema={})]))
    await until(lambda: all(("{}", None) in grammars(r) for r in (replica, adopted)))
    assert (await space.get("pod", "a"))["metadata"] == pod["metadata"]


async def test_a_gate_opens_at_the_deadline_and_a_failing_schema_is_named(
    space, port, operator, engine_at
):
    await engine_at("127.0.0.2", api_key="unknown")
    picky = await engine_at("127.0.0.3")
    picky.faults.error, picky.faults.message = 400, "Failed to compile json grammar"
    picky.faults.only_on = b"why"
    await space.apply(schema_registry("team", port=port, schemas=[entry()], warming={"seconds": 3}))
    await space.add_pod("locked", "127.0.0.2", ready=False, gated=True)
    await space.add_pod("picky", "127.0.0.3", ready=False, gated=True)
    follower = LABELS | {"leaderworkerset.sigs.k8s.io/worker-index": "1"}
    await space.apply(pod_object("follower", follower, gated=True))
    operator()
    await space.gate_is("follower", "True", reason="Warm")
    gate = await space.gate_is("locked", "True", reason="DeadlineExceeded")
    assert gate["message"].endswith("serving cold: the engine refuses the key")
    await space.gate_is("picky", "True")
    team = await reported(space, "team", lambda status: len(status["problems"]) == 2)
    assert "schemas/answer@1: it does not compile, on picky" in team["status"]["problems"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
async def test_with_redis_down_pods_are_warmed_from_the_resources(
    space, port, redis, operator, engine_at, fault
):
    redis.process.child.send_signal(fault)
    replica = await engine_at("127.0.0.2")
    await space.apply(schema_registry("team", port=port, schemas=[entry()]))
    await space.add_pod("a", "127.0.0.2", ready=False, gated=True)
    operator()
    await space.gate_is("a", "True", reason="Warm")
    assert grammars(replica)
    assert condition(await reported(space, "team"), "Degraded")["reason"] == "RegistryUnavailable"
    await asyncio.to_thread(redis.process.kill)
    await asyncio.to_thread(redis.start)
    await reported(
        space, "team", lambda status: (status["versions"], status["problems"]) == (1, [])
    )


async def test_a_leader_that_cannot_renew_has_stopped_before_the_next_begins(
    space, operator, tmp_path
):
    async def leads(process):
        return b"stoker_operator_leader 1.0" in (await process.admin.get("/metrics")).body

    async with relayed(tmp_path) as relay:
        first = operator("--lease-secs", 4, KUBECONFIG=str(relay.kubeconfig))
        await until(lambda: "leading" in first.output())
        second = operator("--lease-secs", 4)
        await asyncio.to_thread(second.wait_for, f"{second.admin.url}/readyz")
        assert (await leads(first), await leads(second)) == (True, False)
        relay.mode = "hang"
        await until(lambda: leads(second))
        assert not await leads(first)
        relay.mode = "pass"
        second.child.terminate()
        await until(lambda: leads(first))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("pods", "schemas"), [(20, 30), pytest.param(200, 1000, marks=pytest.mark.long)]
)
async def test_a_settled_operator_writes_nothing_but_its_lease(
    space, operator, tokenizer_dir, tmp_path, pods, schemas
):
    with simulated_fleet([ReplicaConfig(MODEL, str(tokenizer_dir))]) as (url,):
        entries = [{"name": f"s{n}", "version": 1, "text": schema_text(n)} for n in range(schemas)]
        spec = {"port": int(url.rpartition(":")[2]), "selector": {"matchLabels": LABELS}}
        halves = entries[::2], entries[1::2]
        await space.apply(
            *(schema_registry(f"r{n}", schemas=h, **spec) for n, h in enumerate(halves))
        )
        await space.apply(*(pod_object(f"p{n}", gated=True) for n in range(pods)))
        kube = await Kube.connect(space.name)
        for number in range(pods):
            await kube.call(
                "PATCH",
                kube.path("v1", "pods", f"p{number}", "status"),
                {"status": pod_status("127.0.0.1", ready=False)},
                content_type="application/strategic-merge-patch+json",
            )
        await kube.close()
        async with relayed(tmp_path) as relay:
            began = time.monotonic()
            process = operator(KUBECONFIG=str(relay.kubeconfig))

            async def has_settled():
                statuses = [found["status"] for found in await space.get("sreg")]
                gates = [
                    condition(p, "stoker.dev/warm").get("status") for p in await space.get("pods")
                ]
                await asyncio.sleep(pods / 100)
                return {s.get("warmPods") for s in statuses} == {pods} and set(gates) == {"True"}

            await soon(has_settled, 900)
            settled_after = time.monotonic() - began
            relay.writes.clear()
            # Long enough, in the long form, for a relist and a look for drift.
            await until(lambda: len(relay.writes) >= 2 + pods // 10, 120)
            assert {path.split("/")[-2] for path in relay.writes} == {"leases"}
            print(f"settled in {settled_after:.0f} s; peak RSS: {_peak_rss(process.child.pid)}")


def _peak_rss(pid):
    def of(member):
        lines = Path(f"/proc/{member.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) // 1024 for line in lines if line.startswith("VmHWM"))

    parent = psutil.Process(pid)
    return f"{of(parent)} MiB, and {[of(child) for child in parent.children()]} in its children"
