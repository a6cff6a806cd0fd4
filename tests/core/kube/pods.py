"""Pods as the API server describes them."""

import json
from datetime import UTC, datetime

from stoker.kube.pods import GATE, read_pod

NOW = 1000


def pod(name="a", ready=False, up_for=1, gate=None, gates=(GATE,), restarts=(0, 0), **metadata):
    since = datetime.fromtimestamp(NOW - (up_for or 0), UTC).isoformat()
    conditions = [
        {"type": "Ready", "status": str(ready), "lastTransitionTime": None},
        {"type": "ContainersReady", "status": str(bool(up_for)), "lastTransitionTime": since},
        *([{"type": GATE, "status": "True", "message": gate}] if gate else []),
    ]
    containers = [{"name": "engine", "ports": [{"containerPort": 1}]}, {"name": "sidecar"}]
    statuses = [
        {"name": c["name"], "restartCount": n} for c, n in zip(containers, restarts, strict=True)
    ]
    return read_pod(json.dumps({
        "metadata": {"name": name} | metadata,
        "spec": {"containers": containers, "readinessGates": [{"conditionType": g} for g in gates]},
        "status": {"podIP": "::1", "conditions": conditions, "containerStatuses": statuses},
    }))  # fmt: skip
