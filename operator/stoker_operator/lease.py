"""Leader election on a Lease. The client's own can leave two leaders when a renewal hangs."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import orjson

from stoker.kube.api import Kube, KubeError

log = logging.getLogger(__name__)


def lease_name(release: str | None) -> str:
    """The chart's Role spells the same names."""
    return "stoker-operator" if release in (None, "", "stoker") else f"stoker-operator-{release}"


class LeaderLease:
    """The Kubernetes Lease that says which of several operators is at work."""

    def __init__(self, kube: Kube, name: str, identity: str, seconds: int) -> None:
        self._kube = kube
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._path = kube.path("coordination.k8s.io/v1", "leases")
        self._seen: Any = None
        self._seen_at = self._renewed_at = 0.0

    async def acquire(self) -> None:
        problem = None
        while True:
            try:
                if await self._claim():
                    return
            except KubeError as error:
                if error.status != 409 and str(error) != problem:
                    log.warning("the Lease: %s", problem := str(error))
            await asyncio.sleep(self._seconds / 15)

    async def hold(self) -> None:
        """Returns when leading must stop, which is well before another may begin."""
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._renewed_at + self._seconds * 2 / 3 - monotonic()):
                    await asyncio.sleep(self._seconds / 7)
                    with suppress(KubeError):
                        if not await self._claim():
                            return

    async def release(self) -> None:
        """Saves the next leader its wait."""
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._read()
                if lease["spec"].get("holderIdentity") == self._identity:
                    lease["spec"]["holderIdentity"] = ""
                    await self._kube.call("PUT", f"{self._path}/{self._name}", lease)

    async def _claim(self) -> bool:
        began = monotonic()
        lease = await self._read()
        spec = lease["spec"]
        # Expiry goes by how long the record has stood still here, so clocks need not agree.
        if spec != self._seen:
            self._seen, self._seen_at = spec, monotonic()
        holder = spec.get("holderIdentity")
        has_expired = monotonic() - self._seen_at > spec.get("leaseDurationSeconds", 0)
        if holder and holder != self._identity and not has_expired:
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease["spec"] = spec | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "acquireTime": spec.get("acquireTime") if holder == self._identity else now,
            "renewTime": now,
        }
        if "resourceVersion" in lease["metadata"]:
            await self._kube.call("PUT", f"{self._path}/{self._name}", lease)
        else:
            await self._kube.call("POST", self._path, lease)
        self._renewed_at = began
        return True

    async def _read(self) -> Any:
        try:
            return {"spec": {}} | orjson.loads(
                await self._kube.call("GET", f"{self._path}/{self._name}")
            )
        except KubeError as error:
            if error.status != 404:
                raise
            return {"metadata": {"name": self._name}, "spec": {}}
