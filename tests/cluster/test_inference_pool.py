import pytest
import yaml

from stoker_cli.main import build_parser
from tests.cluster.rendered import EXAMPLES, dry_run, one, pod_of, render
from tests.cluster.support import CommandError

GATEWAY = yaml.safe_load((EXAMPLES / "values-gateway.yaml").read_text())


def with_pool(**values):
    return GATEWAY | {"inferencePool": GATEWAY["inferencePool"] | values}


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


async def test_the_route_leads_to_the_engines_and_the_pool_to_the_routers_picker(space):
    objects = await render(with_pool(tlsSecret="picker-tls"))
    engine, router = pod_of(objects, "engine"), pod_of(objects, "router")
    (backend,) = one(objects, "HTTPRoute", "stoker-picker")["spec"]["rules"][0]["backendRefs"]
    pool = one(objects, backend["kind"], backend["name"])["spec"]
    assert selects(pool["selector"]["matchLabels"], engine)
    (target,) = pool["targetPorts"]
    assert f"--port={target['number']}" in engine["spec"]["containers"][0]["args"]

    service = one(objects, "Service", pool["endpointPickerRef"]["name"])["spec"]
    (port,), (container,) = service["ports"], router["spec"]["containers"]
    assert selects(service["selector"], router)
    assert port["port"] == pool["endpointPickerRef"]["port"]["number"]
    flags = build_parser().parse_args(container["args"])
    assert {"name": port["targetPort"], "containerPort": flags.picker_port} in container["ports"]
    assert flags.picker_tls_dir in [mount["mountPath"] for mount in container["volumeMounts"]]
    await dry_run(space, [each for each in objects if each["kind"] != "InferencePool"])


async def test_the_gateway_may_reach_the_engines_and_nobody_else_the_picker():
    objects = await render(GATEWAY)
    (gateway,) = GATEWAY["inferencePool"]["gateways"]
    to_engines = one(objects, "NetworkPolicy", "stoker-pool-default")["spec"]["ingress"][0]
    assert gateway in to_engines["from"]
    rules = one(objects, "NetworkPolicy", "stoker-picker")["spec"]["ingress"]

    def admitted(port):
        return [
            rule.get("from", "anyone")
            for rule in rules
            for each in rule["ports"]
            if each["port"] <= port <= each.get("endPort", each["port"])
        ]

    assert [admitted(port) for port in (9002, 29000, 30000)] == [
        [[gateway]],
        ["anyone"],
        ["anyone"],
    ]


@pytest.mark.parametrize("missing", ["parentRefs", "gateways"])
async def test_a_missing_value_is_named(missing):
    with pytest.raises(CommandError, match=f"inferencePool.{missing} must"):
        await render(with_pool(**{missing: []}))
