"""Resources whose controllers the test cluster lacks, against their projects' own schemas."""

import json
import shutil
import subprocess

import pytest
import yaml

from scripts.generate import ROOT, find_tool

SCRIPT = """
import { ScaledObject } from "@kubernetes-models/keda/keda.sh/v1alpha1/ScaledObject";
import { HTTPRoute } from "@kubernetes-models/gateway-api/gateway.networking.k8s.io/v1/HTTPRoute";
import { PodMonitor, PrometheusRule }
  from "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1";
const object = JSON.parse(process.argv[2]);
new ({ ScaledObject, HTTPRoute, PodMonitor, PrometheusRule }[object.kind])(object).validate();
"""


@pytest.mark.long
@pytest.mark.skipif(not (shutil.which("npm") and find_tool("helm")), reason="needs npm and helm")
def test_they_are_valid(tmp_path):
    packages = [
        f"@kubernetes-models/{name}" for name in ("keda", "gateway-api", "prometheus-operator")
    ]
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--prefix", tmp_path, *packages], check=True
    )
    (script := tmp_path / "validate.mjs").write_text(SCRIPT)
    values = [
        f"--values={ROOT}/manifests/examples/values-{name}.yaml"
        for name in ("gateway", "production")
    ]
    to_zero = "--set=pools.chat.autoscaling.minReplicas=0"
    rendered = subprocess.check_output(
        [find_tool("helm"), "template", ROOT / "charts/stoker", *values, to_zero]
    )
    objects = [found for found in yaml.safe_load_all(rendered) if found]
    for kind, wrong in {
        "ScaledObject": "triggers",
        "HTTPRoute": "rules",
        "PodMonitor": "selector",
        "PrometheusRule": "groups",
    }.items():
        good = [found for found in objects if found["kind"] == kind]
        bad = good[0] | {"spec": good[0]["spec"] | {wrong: 1}}
        for candidate, status in (*((each, 0) for each in good), (bad, 1)):
            assert subprocess.run(["node", script, json.dumps(candidate)]).returncode == status
