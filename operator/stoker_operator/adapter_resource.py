"""The ModelAdapter resource. Its CRD comes from these."""

from typing import Annotated

from pydantic import ConfigDict, Field

from stoker.adapters.records import LONGEST_SOURCE, MOST_REPLICAS, SOURCE, Adapter
from stoker_operator.resource import Condition, Metadata, Model, keyed_by, rule

KIND = "ModelAdapter"
PLURAL = "modeladapters"
_Replicas = Annotated[int, Field(ge=1, le=MOST_REPLICAS)]


class AdapterSpec(Model):
    """A LoRA adapter to keep loaded. Clients call it by the resource's name."""

    model_config = ConfigDict(
        json_schema_extra=rule(
            "self.minReplicas <= self.maxReplicas", "minReplicas is above maxReplicas"
        )
    )

    model: Annotated[str, Field(min_length=1, max_length=1024)]
    """The served name of its base model."""
    source: Annotated[
        str,
        Field(
            pattern=f"^({SOURCE.pattern})$",
            max_length=LONGEST_SOURCE,
            json_schema_extra=rule("self == oldSelf", "other weights need another ModelAdapter"),
        ),
    ]
    """A Hub id, a folder in the engines' containers, or s3://BUCKET/FOLDER. It never changes."""
    min_replicas: _Replicas = 1
    """Copies that it keeps without any traffic, once every adapter has one."""
    max_replicas: _Replicas = MOST_REPLICAS
    """Copies that it never exceeds, however many slots are free."""


class AdapterStatus(Model):
    """Where the adapter is loaded."""

    observed_generation: int = -1
    """The generation of the spec that this describes."""
    conditions: Annotated[list[Condition], Field(json_schema_extra=keyed_by("type"))] = []  # noqa: RUF012
    """Ready while an engine has it loaded; Degraded while there are problems."""
    problems: list[str] = []  # noqa: RUF012
    """What engines refused, in their words, or what is lacking."""
    replicas: int = 0
    """How many engines have it loaded."""
    pods: list[str] = []  # noqa: RUF012
    """The first 100 of them."""


class ModelAdapter(Model):
    """The custom resource."""

    metadata: Metadata
    spec: AdapterSpec
    status: AdapterStatus = AdapterStatus()

    @property
    def adapter(self) -> Adapter:
        name, namespace, spec = self.metadata.name, self.metadata.namespace, self.spec
        return Adapter(
            name, spec.model, spec.source, spec.min_replicas, spec.max_replicas, namespace
        )
