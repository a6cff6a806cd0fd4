"""kubectl and helm, in a namespace of the test's own."""

import asyncio
import json
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path

from stoker.kube.pods import GATE

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/stoker"
LABELS = {"app": "engine"}


class CommandError(Exception):
    pass


async def run(*command, given=None):
    child = await asyncio.create_subprocess_exec(
        *map(str, command), stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        output, errors = await child.communicate(given and json.dumps(given).encode())
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if child.returncode:
        raise CommandError(f"{errors.decode()}\n{output.decode()[-2000:]}")
    return output.decode()


async def soon(condition, seconds=60):
    """Like `until`, for conditions that cost a process each."""
    async with asyncio.timeout(seconds):
        while not (value := await condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    return value


def condition(resource, kind):
    conditions = resource.get("status", {}).get("conditions", ())
    return next((found for found in conditions if found["type"] == kind), {})


def pod_object(name, labels=LABELS, gated=False, **metadata):
    """No scheduler takes it, so its status is the test's to write."""
    spec = {
        "schedulerName": "nobody",
        "containers": [{"name": "engine", "image": "none"}],
        "readinessGates": [{"conditionType": GATE}] * gated,
    }
    metadata |= {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def pod_status(ip, ready=True, restarts=0, containers_ready=True, since="2100-01-01T00:00:00Z"):
    container = {"name": "engine", "image": "none", "imageID": "", "restartCount": restarts}
    return {
        "podIP": ip,
        "podIPs": [{"ip": ip}, {"$patch": "replace"}] if ip else None,
        "containerStatuses": [container | {"ready": containers_ready}],
        "conditions": [
            {"type": "Ready", "status": str(ready)},
            {
                "type": "ContainersReady",
                "status": str(containers_ready),
                "lastTransitionTime": since,
            },
        ],
    }


def schema_registry(name, **spec):
    return {
        "apiVersion": "stoker.dev/v1alpha1",
        "kind": "SchemaRegistry",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": LABELS}} | spec,
    }


class Space:
    def __init__(self, name):
        self.name = name

    async def kubectl(self, *words, given=None):
        return await run("kubectl", "-n", self.name, *words, given=given)

    async def helm(self, *words, given=None, program="helm"):
        return await run(program, "-n", self.name, *words, given=given)

    async def apply(self, *objects, flags=()):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        await self.kubectl("apply", "--server-side", *flags, "-f", "-", given=listed)

    async def get(self, *words):
        found = json.loads(
            await self.kubectl("get", *words, "-o", "json", "--ignore-not-found") or "{}"
        )
        return found.get("items", found)

    async def set_status(self, name, *arguments, **options):
        patch = json.dumps({"status": pod_status(*arguments, **options)})
        await self.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)

    async def add_pod(self, name, ip, ready=True, **options):
        await self.apply(pod_object(name, **options))
        await self.set_status(name, ip, ready)

    async def gate(self, name):
        return condition(await self.get("pod", name), GATE)

    async def gate_is(self, name, status, seconds=60, **fields):
        async def matches():
            gate = await self.gate(name)
            return ({"status": status} | fields).items() <= gate.items() and gate

        return await soon(matches, seconds)
