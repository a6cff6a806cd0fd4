"""All that the operator writes to Kubernetes, apart from its Lease."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from stoker.kube.api import Kube, KubeError
from stoker.kube.pods import Condition, Pod
from stoker_operator.resource import API_VERSION, Metadata, Model


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def set_gate(kube: Kube, pod: Pod, gate: Condition) -> bool:
    """False if the pod has changed since it was seen. The kubelet's conditions are not touched."""
    patch = {
        "metadata": {"resourceVersion": pod.metadata.resource_version},
        "status": {"conditions": [msgspec.to_builtins(gate)]},
    }
    path = kube.path("v1", "pods", pod.name, "status")
    try:
        await kube.call("PATCH", path, patch, content_type="application/strategic-merge-patch+json")
    except KubeError as error:
        if error.status not in (404, 409):
            raise
        return False
    return True


async def set_status(kube: Kube, plural: str, resource: Metadata, status: Model) -> None:
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": resource.uid},
        {"op": "add", "path": "/status", "value": status.model_dump(mode="json", by_alias=True)},
    ]
    path = kube.path(API_VERSION, plural, resource.name, "status")
    await kube.call("PATCH", path, patch, content_type="application/json-patch+json")


async def warn_of_pod(kube: Kube, pod: Pod, reason: str, message: str) -> None:
    about = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.metadata.uid}
    await _warn(kube, about, reason, message)


async def warn_of_resource(kube: Kube, kind: str, resource: Metadata, message: str) -> None:
    about = {"apiVersion": API_VERSION, "kind": kind, "name": resource.name, "uid": resource.uid}
    await _warn(kube, about, "Degraded", message)


async def _warn(kube: Kube, about: dict[str, Any], reason: str, message: str) -> None:
    event = {
        "metadata": {"generateName": "stoker-"},
        "involvedObject": about | {"namespace": kube.namespace},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "stoker-operator"},
        "firstTimestamp": now(),
        "lastTimestamp": now(),
        "count": 1,
    }
    await kube.call("POST", kube.path("v1", "events"), event)
