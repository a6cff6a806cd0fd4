"""The chart's prefill and decode pools."""

from contextlib import suppress

import aiohttp
import pytest
import yaml

from stoker.wire.reports import Role
from tests.cluster.release import SIMULATED, Release, gpus
from tests.cluster.rendered import EXAMPLES, containers, dry_run, one, render, variables
from tests.cluster.support import CommandError, condition, soon
from tests.support import chat, until

PAIR = yaml.safe_load((EXAMPLES / "values-prefill-decode.yaml").read_text())


def changed(**pools):
    return PAIR | {"pools": PAIR["pools"] | pools}


async def test_the_api_server_takes_the_example_and_only_partners_reach_each_other(space):
    objects = await render(changed(whole={"replicas": 1}, other={"model": "org/other"}))
    await dry_run(space, objects)

    def open_to(name):
        rules = one(objects, "NetworkPolicy", f"stoker-pool-{name}")["spec"]["ingress"]
        peers = [peer for rule in rules if "ports" not in rule for peer in rule["from"]]
        return [peer["podSelector"]["matchLabels"]["stoker.dev/pool"] for peer in peers]

    names = "prefill", "decode", "whole", "other"
    assert [open_to(name) for name in names] == [["decode"], ["prefill"], [], []]


async def test_a_decode_pool_notices_even_a_quick_restart_of_a_prefill_container():
    pool = one(await render(PAIR), "StatefulSet", "stoker-pool-decode")
    (engine,) = containers([pool], "engine")
    assert variables(engine)["SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL"] == "2"


@pytest.mark.parametrize(
    ("decode", "complaint"),
    [
        ({"role": "decode", "model": "org/other"}, "needs a pool of org/other with role: prefill"),
        ({"role": "decode", "transfer": {"backend": "nixl"}}, "the same transfer.backend"),
        ({"role": "Decoder"}, "must be one of"),
    ],
)
async def test_pools_that_cannot_pair_are_refused(decode, complaint):
    with pytest.raises(CommandError, match=complaint):
        await render(changed(decode=decode))


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_an_installed_pair_is_warmed_and_serves(space, bed, engine_dir, tmp_path):
    await gpus(2)
    side = SIMULATED | {"model": "smol", "weights": {"claim": {"name": "model"}}}
    pools = {"default": side | {"role": "prefill"}, "decode": side | {"role": "decode"}}
    release = Release(space, {"pools": pools, "router": {"replicas": 1}})
    await release.provide_volumes(engine_dir / "model", tmp_path)
    await release.install()
    for pod in await release.pods("engine"):
        assert condition(pod, "stoker.dev/warm")["reason"] == "Warm"
    client = await release.client(bed)

    async def answer():
        with suppress(aiohttp.ClientConnectorError):  # the Service has no endpoint yet
            return (reply := await client.post(chat())).status == 200 and reply

    reply = await soon(answer)
    assert reply.replica == "stoker-pool-default-0"
    assert reply.headers["x-stoker-decode"] == "stoker-pool-decode-0"
    await release.helm("uninstall", "stoker", "--wait")


async def test_each_side_may_have_a_selector_of_its_own(bed, space, port, engine_at):
    for number, role in enumerate(("prefill", "decode", "both"), 2):
        await engine_at(f"127.0.0.{number}", role=Role(role))
        await space.add_pod(role, f"127.0.0.{number}")
        await space.kubectl("label", "pod", role, f"side={role}")
    served = await bed.router(
        (),
        service_discovery=True,
        prefill_selector=("app=engine", "side=prefill"),
        decode_selector=("app=engine", "side=decode"),
        service_discovery_namespace=space.name,
        service_discovery_port=port,
    )
    await until(lambda: served.usable)
    assert (await served.post(chat())).headers["x-stoker-decode"] == "decode"
    assert served.router.fleet.monitors.keys() == {"prefill", "decode"}
