"""Read and screen what the resources declare."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

import orjson
from msgspec.structs import replace

from stoker.kube.api import Kube, KubeError
from stoker.registry.records import RegistryError, Version, key_of
from stoker.registry.service import Registry, trimmed
from stoker.schemas.modes import Kind
from stoker.schemas.text import SchemaError
from stoker_operator.registry.plan import Declaration, version_name
from stoker_operator.resource import Entry, SchemaRegistry

_CONFIG_MAP_SECONDS = 10
_NOT_A_PREFIX = "not JSON or YAML of a prefix; `stoker schema push --prefix` names the fault"


def entries_of(resource: SchemaRegistry) -> Iterator[tuple[str, Kind, Entry]]:
    for schema in resource.spec.schemas:
        yield key_of("schemas", schema.name), Kind(schema.kind), schema
    for prefix in resource.spec.prefixes:
        yield key_of("prefixes", prefix.name), Kind.PREFIX, prefix


class ConfigMaps:
    """The ConfigMaps that entries refer to.

    They are polled by name, since a watch would need the right to list the whole namespace.
    """

    def __init__(self, kube: Kube) -> None:
        #: Each one's data, or why it could not be read.
        self.data: dict[str, Mapping[str, str] | str] = {}
        self._kube = kube
        self._read_at = 0.0

    async def refresh(self, resources: Sequence[SchemaRegistry], has_changed: bool) -> None:
        if not has_changed and monotonic() - self._read_at < _CONFIG_MAP_SECONDS:
            return
        entries = (entry for resource in resources for _, _, entry in entries_of(resource))
        names = {entry.config_map.name for entry in entries if entry.config_map}
        self.data = {name: await self._read(name) for name in sorted(names)}
        self._read_at = monotonic()

    async def _read(self, name: str) -> Mapping[str, str] | str:
        try:
            body = await self._kube.call("GET", self._kube.path("v1", "configmaps", name))
        except KubeError as error:
            return str(error) if 400 <= error.status < 429 else self.data.get(name, str(error))
        return dict(orjson.loads(body).get("data") or {})


class DeclarationReader:
    """Turns resources into declarations. It remembers the results, to screen each text once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._screened: dict[tuple[Kind, str], Version | str] = {}

    async def read(
        self,
        resources: Sequence[SchemaRegistry],
        config_maps: Mapping[str, Mapping[str, str] | str],
        digests: Mapping[str, Mapping[str, str]],
    ) -> list[Declaration]:
        """`digests` is what each resource, by uid, has stored."""
        declarations, screened = [], {}
        for resource in resources:
            by_key: defaultdict[str, dict[int, Version | str]] = defaultdict(dict)
            for key, kind, entry in entries_of(resource):
                try:
                    content = kind, _text_of(entry, config_maps)
                except SchemaError as error:
                    by_key[key][entry.version] = str(error)
                    continue
                if content not in self._screened:
                    self._screened[content] = await self._screen(*content)
                found = screened[content] = self._screened[content]
                if isinstance(found, Version):
                    state = "deprecated" if entry.deprecated else "active"
                    found = replace(found, version=entry.version, state=state)
                by_key[key][entry.version] = found
            stored = digests[resource.metadata.uid]
            for key, versions in by_key.items():
                known = {n: d for n in versions if (d := stored.get(version_name(key, n)))}
                declarations.append(
                    Declaration(key, resource.owner, resource.spec.compatibility, versions, known)
                )
        self._screened = screened
        return declarations

    async def _screen(self, kind: Kind, text: str) -> Version | str:
        text = trimmed(kind, text)
        try:
            self._registry.check_size(len(text))
            if kind in (Kind.JSON, Kind.PREFIX):
                text = await self._registry.screener.as_json(text)
                self._registry.check_size(len(text))  # YAML's aliases multiply
            return await self._registry.screened(kind, text)
        except RegistryError as error:
            return str(error)
        except SchemaError as error:
            # The message can quote its input, and it goes to Events and the log.
            return _NOT_A_PREFIX if kind is Kind.PREFIX else str(error)


def _text_of(entry: Entry, config_maps: Mapping[str, Mapping[str, str] | str]) -> str:
    if not (source := entry.config_map):
        return entry.text or ""
    if isinstance(data := config_maps[source.name], str):
        raise SchemaError(f"cannot read the ConfigMap {source.name}: {data}")
    if source.key not in data:
        raise SchemaError(f"the ConfigMap {source.name} has no key {source.key}")
    return data[source.key]
