"""What the chart asks of GPU nodes, and its command lines as SGLang reads them."""

import json
import re

import pytest
import yaml

from tests.cluster.rendered import (
    EXAMPLES,
    MINIMAL,
    PRODUCTION,
    containers,
    dry_run,
    one,
    pod_of,
    pool,
    render,
    variables,
)
from tests.cluster.support import run

GIB = 2**30
SHIPPED = {
    name: yaml.safe_load((EXAMPLES / f"values-{name}.yaml").read_text())
    for name in ("8b-one-gpu", "32b-two-gpus", "moe-two-nodes")
}
# With the model "dummy", SGLang checks its arguments and reads no files.
READ_COMMAND_LINES = """
import argparse, json, sys
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.server_args import ServerArgs, compute_world_size

parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
# SGLang would work these out from the model, the GPU and the parallel sizes.
derived = ["--chunked-prefill-size=8192", "--page-size=1", "--disable-overlap-schedule"]
found = []
for line in json.load(sys.stdin):
    given = ServerArgs.from_cli_args(parser.parse_args([*derived, *line, "--model-path=dummy"]))
    given.resolve_once()
    given.check_server_args()
    read = resolving_view(given)
    gpus = compute_world_size(dp_size=read.dp_size, tp_size=read.tp_size, pp_size=read.pp_size)
    found.append([gpus // read.nnodes, read.hicache_size])
print(json.dumps(found))
"""


def mebibytes(quantity):
    return int(quantity.removesuffix("Mi")) * 2**20


async def check_command_lines(engine_dir):
    storage = {
        "enabled": True,
        "storageBackend": "file",
        "storageConfig": {"prefetch_threshold": 64},
    }
    more = [
        pool(revision="main", chatTemplate="x", grammarBackend="llguidance") | {"ipv6": True},
        pool(tensorParallel=8, dataParallel=8, dpAttention=True, hierarchicalCache=storage),
        # Spellings that SGLang 1.0 has dropped, which values written for 0.5 have.
        pool(
            tensorParallel=8,
            dataParallel=8,
            extraArgs=["--enable-dp-attention"],
            toolCallParser="qwen25",
        ),
    ]
    pair = yaml.safe_load((EXAMPLES / "values-prefill-decode.yaml").read_text())
    pair["poolDefaults"] |= {
        "transfer": {"backend": "nixl"},
        "hierarchicalCache": {"enabled": True},
    }
    engines = []
    for values in (*SHIPPED.values(), PRODUCTION, *more, pair):
        engines += containers(await render(values), "engine")
    lines = [[re.sub(r"\$\(\w+\)", "1", word) for word in engine["args"]] for engine in engines]
    python = "env", "SGLANG_USE_CPU_ENGINE=1", "TORCHDYNAMO_DISABLE=1", engine_dir / "bin/python"
    output = await run(*python, "-c", READ_COMMAND_LINES, given=lines)
    read = json.loads(output.splitlines()[-1])
    assert [gpus for gpus, _ in read] == [1, 2, 8, 8, 4, 1, 8, 8, 1, 8, 8, 2, 2]
    for engine, (gpus, host_cache_gb) in zip(engines, read, strict=True):
        resources = engine["resources"]
        assert resources["limits"]["nvidia.com/gpu"] == gpus
        assert mebibytes(resources["requests"]["memory"]) >= gpus * (host_cache_gb * 1e9 + 8 * GIB)
    assert sum(host_cache_gb > 0 for _, host_cache_gb in read) == 3


async def test_sglang_takes_each_command_line_and_uses_what_its_pod_asks_for(engine_dir):
    await check_command_lines(engine_dir)


@pytest.mark.parametrize("name", SHIPPED)
async def test_the_api_server_takes_each_shipped_values_file(space, name):
    await dry_run(space, await render(SHIPPED[name]))


async def test_an_engine_on_two_nodes_can_use_rdma():
    for engine in containers(objects := await render(SHIPPED["moe-two-nodes"]), "engine"):
        assert engine["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    spec = pod_of(objects, "engine")["spec"]
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    # A process of another user would not get the capability.
    assert spec["securityContext"]["runAsUser"] == 0


async def test_gpus_can_come_from_a_resource_claim(space):
    claims = [{"name": "gpus", "resourceClaimTemplateName": "two-gpus"}]
    resources, patch = {"claims": [{"name": "gpus"}]}, {"spec": {"resourceClaims": claims}}
    objects = await render(pool(tensorParallel=2, gpus=0, resources=resources, podPatch=patch))
    await dry_run(space, objects)
    resources = containers(objects, "engine")[0]["resources"]
    assert ("limits" in resources, mebibytes(resources["requests"]["memory"])) == (False, 16 * GIB)


async def test_downloads_and_compiled_kernels_go_to_the_cache_volume(space):
    bucket = {"s3": {"uri": "s3://models/a"}}
    objects = await render(pool(cache={"size": "100Gi"}, weights=bucket))
    spec = pod_of(objects, "engine")["spec"]
    (engine,) = spec["containers"]
    cached = [m["mountPath"] for m in engine["volumeMounts"] if m["name"] == "stoker-cache"]
    assert cached == [f"{variables(engine)['HOME']}/.cache", "/models/default"]
    assert {"name": "stoker-cache", "emptyDir": {"sizeLimit": "100Gi"}} in spec["volumes"]
    assert mebibytes(engine["resources"]["requests"]["ephemeral-storage"]) == 100 * GIB

    objects = await render(pool(cache={"size": "100Gi", "storageClass": "fast"}, weights=bucket))
    await dry_run(space, objects)
    (claim,) = one(objects, "StatefulSet", "stoker-pool-default")["spec"]["volumeClaimTemplates"]
    assert claim["metadata"]["name"] == "stoker-cache"
    assert "ephemeral-storage" not in containers(objects, "engine")[0]["resources"]["requests"]


async def test_kv_events_are_off_on_ipv6_where_sglang_cannot_publish_them():
    (engine,) = containers(await render(MINIMAL | {"ipv6": True}), "engine")
    assert "--host=::" in engine["args"] and "kv-events" not in str(engine["args"])
