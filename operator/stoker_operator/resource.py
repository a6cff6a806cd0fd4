"""The SchemaRegistry resource. Its CRD and its part of the chart's values come from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from stoker.registry.records import NAME
from stoker.schemas.modes import Mode

API_VERSION = "stoker.dev/v1alpha1"
KIND = "SchemaRegistry"
PLURAL = "schemaregistries"
DEFAULT_PORT = 30000
_MOST_ENTRIES = 2000


def rule(condition: str, message: str) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": condition, "message": message}]}


def keyed_by(*keys: str) -> dict[str, Any]:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys)}


class Model(BaseModel):
    """The base of every part of the resource: frozen, with camelCase names."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True, frozen=True
    )


class Requirement(Model):
    """One condition on a pod's label."""

    key: str
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """As in any label selector."""
    values: list[str] = []
    """For In and NotIn."""

    def matches(self, labels: dict[str, str]) -> bool:
        is_by_value = self.operator in ("In", "NotIn")
        found = labels.get(self.key) in self.values if is_by_value else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Model):
    """A Kubernetes label selector."""

    model_config = ConfigDict(
        json_schema_extra=rule(
            "size(self.matchLabels) + size(self.matchExpressions) > 0", "name at least one label"
        )
    )

    match_labels: dict[str, str] = {}
    """Labels that a pod must have."""
    match_expressions: list[Requirement] = []
    """Further conditions on its labels."""

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


class ConfigMapKey(Model):
    """One key of a ConfigMap."""

    name: Annotated[str, Field(min_length=1)]
    """A ConfigMap in this namespace."""
    key: str
    """The key in its data."""


class Entry(Model):
    """One version of a prefix or a schema."""

    model_config = ConfigDict(
        json_schema_extra=rule(
            "has(self.text) != has(self.configMap)", "give either text or configMap"
        )
    )

    name: Annotated[str, Field(pattern=f"^{NAME.pattern}$", max_length=64)]
    """Up to 64 letters, digits, _, . and -."""
    version: Annotated[int, Field(ge=1, le=2**31 - 1)]
    """A version never changes. Add a higher one."""
    text: str | None = None
    """JSON or YAML, as a string so that nothing sorts its properties; or a regex or grammar."""
    config_map: ConfigMapKey | None = None
    """Where the text is, instead."""
    deprecated: bool = False
    """It is still served by its number, but is not warmed."""


class SchemaEntry(Entry):
    """One version of a JSON Schema, regex or grammar."""

    kind: Literal["json", "regex", "ebnf"] = "json"
    """What the text is."""


class Warming(Model):
    """The budget for warming one pod."""

    seconds: Annotated[int, Field(ge=1, le=86_400)] = 120
    """From the engine being up. Then the gate opens, however far warming has come."""
    cache_percent: Annotated[int, Field(ge=0, le=95)] = 80
    """The share of a replica's cache that prefixes may fill."""


class Content(Model):
    """What to register and warm."""

    compatibility: Mode = Mode.BACKWARD
    """How each version must relate to the one before it."""
    schemas: Annotated[
        list[SchemaEntry],
        Field(max_length=_MOST_ENTRIES, json_schema_extra=keyed_by("name", "version")),
    ] = []
    """One entry for each version."""
    prefixes: Annotated[
        list[Entry], Field(max_length=_MOST_ENTRIES, json_schema_extra=keyed_by("name", "version"))
    ] = []
    """Most valuable first. The text holds messages, and may hold tools and a model."""
    warming: Warming = Warming()
    """The budget for each pod. Where several resources select one, the largest holds."""


class Spec(Content):
    """What to register, and the pods to warm with it."""

    selector: Selector
    """The SGLang pods to warm, in this namespace."""
    port: Annotated[int, Field(ge=1, le=65535)] = DEFAULT_PORT
    """Their port."""


class Condition(Model):
    """A standard Kubernetes condition."""

    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    last_transition_time: str


class Status(Model):
    """What the operator has made of the spec."""

    observed_generation: int = -1
    """The generation of the spec that this describes."""
    conditions: Annotated[list[Condition], Field(json_schema_extra=keyed_by("type"))] = []
    """Ready once the operator has acted on the spec; Degraded while there are problems."""
    problems: list[str] = []
    """What was refused or could not be warmed."""
    versions: int = 0
    """How many declared versions are in the registry."""
    pods: int = 0
    """How many pods are selected."""
    warm_pods: int = 0
    """How many of them have been through warming."""
    digests: dict[str, str] = {}
    """What each version was stored as. It tells drift in Redis from an edit here."""


class Metadata(Model):
    """The part of the resource's metadata that the operator reads."""

    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    generation: int = 0
    creation_timestamp: str = ""


class SchemaRegistry(Model):
    """The custom resource: schemas and prefixes, and the pods that should hold them."""

    metadata: Metadata
    spec: Spec
    status: Status = Status()

    @property
    def owner(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"
