"""Which Helm release a resource or a pod belongs to, when a namespace has several."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from stoker.kube.api import Kube
from stoker.kube.informer import Informer
from stoker.kube.pods import Pod
from stoker.registry.records import Record
from stoker_operator.resource import SchemaRegistry

_RELEASE = "stoker.dev/release"
_ENGINE_OF = "stoker.dev/engine-of"
_INSTANCE = "app.kubernetes.io/instance"
_OPERATORS = "app.kubernetes.io/name=stoker,app.kubernetes.io/component=operator"


def release_of_resource(resource: SchemaRegistry, installed: Sequence[str]) -> str:
    """`installed` is oldest first. A resource that names no release is the oldest one's."""
    labels = resource.spec.selector.match_labels | resource.metadata.labels
    return _named_release(labels, installed) or installed[0]


def is_left_behind(
    resource: SchemaRegistry, installed: Sequence[str], records: Mapping[str, Record]
) -> bool:
    """Whether a release that is now gone has stored it, so that no other should inherit it."""
    selected = resource.spec.selector.match_labels.get(_ENGINE_OF)
    if selected is None or selected in installed or _RELEASE in resource.metadata.labels:
        return False
    # A selector can also be mistyped or name an own label. Then it is new, or is stored here.
    is_stored_here = any(record.owner == resource.owner for record in records.values())
    return bool(resource.status.digests) and not is_stored_here


def releases_of_pod(
    pod: Pod, resources: Iterable[SchemaRegistry], installed: Sequence[str]
) -> set[str]:
    """The release that it names, or else those whose resources select it, or else the oldest."""
    if named := _named_release(pod.metadata.labels, installed):
        return {named}
    selecting = (r for r in resources if r.spec.selector.matches(pod.metadata.labels))
    return {release_of_resource(r, installed) for r in selecting} or {installed[0]}


def _named_release(labels: Mapping[str, str], installed: Sequence[str]) -> str | None:
    # Users and their tools put other names in these two, so only an installed one counts.
    hints = labels.get(_ENGINE_OF), labels.get(_INSTANCE)
    return labels.get(_RELEASE) or next((name for name in hints if name in installed), None)


class ReleaseFilter:
    """Keeps what belongs to this operator's release. Without a release, it keeps everything."""

    def __init__(self, kube: Kube, release: str | None) -> None:
        #: Set once the other releases are known. Until then, nothing is kept.
        self.is_ready = asyncio.Event()
        self._release = release or ""
        self._installed = [self._release]
        self._operators = Informer(kube, kube.path("apps/v1", "deployments"), _OPERATORS, _read)
        self._operators.on_change = self._update

    async def follow(self) -> None:
        if self._release:
            await self._operators.follow()
        self.is_ready.set()

    def resources(
        self, resources: Iterable[SchemaRegistry], records: Mapping[str, Record]
    ) -> list[SchemaRegistry]:
        """`records` is what this release's registry holds."""
        if not self._release:
            return list(resources)
        if not self.is_ready.is_set():
            return []
        return [
            r
            for r in resources
            if release_of_resource(r, self._installed) == self._release
            and not is_left_behind(r, self._installed, records)
        ]

    def pods(self, pods: Iterable[Pod], resources: Sequence[SchemaRegistry]) -> list[Pod]:
        """`resources` are those of every release."""
        if not self._release:
            return list(pods)
        if not self.is_ready.is_set():
            return []
        return [p for p in pods if self._release in releases_of_pod(p, resources, self._installed)]

    def owns(self, labels: Mapping[str, str]) -> bool:
        """For a resource with no selector. One that names no release is the oldest one's."""
        named = _named_release(labels, self._installed) or self._installed[0]
        return not self._release or named == self._release

    def _update(self) -> None:
        installed = [name for _, name in sorted(self._operators.items.values())]
        # While its own release is being uninstalled, nothing should change hands.
        if self._release in installed:
            self._installed = installed
        elif not self.is_ready.is_set():
            self._installed = [*installed, self._release]
        self.is_ready.set()


def _read(raw: msgspec.Raw) -> tuple[str, str]:
    """When an operator's Deployment was made, and for which release."""
    deployment = msgspec.json.decode(raw)
    # Argo CD can rewrite the Deployment's own instance label, but not its selector.
    labels = deployment["spec"]["selector"].get("matchLabels", {})
    return deployment["metadata"]["creationTimestamp"], labels.get(_INSTANCE, "")
