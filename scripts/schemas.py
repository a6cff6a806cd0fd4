"""The CRD and the chart's values files, from Pydantic models."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel

from scripts.chart_values import Values
from stoker_operator import adapter_resource as adapters
from stoker_operator.resource import API_VERSION, KIND, PLURAL, Spec, Status

GENERATED = "# Written by `make generate`. Change the source, not this file.\n"


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """Structural, as Kubernetes wants it: no references, and no null."""
    root = model.model_json_schema()

    def flat(node: Any) -> Any:
        if "$ref" in node:
            node = root["$defs"][node["$ref"].rpartition("/")[2]] | node
        if {"type": "null"} in node.get("anyOf", ()):
            return flat(node["anyOf"][0] | {"description": node["description"]})
        node = {k: v for k, v in node.items() if k not in ("$ref", "$defs", "title")}
        if "properties" in node:
            node["properties"] = {name: flat(part) for name, part in node["properties"].items()}
        for inner in ("items", "additionalProperties"):
            if isinstance(node.get(inner), dict):
                node[inner] = flat(node[inner])
        return node

    return dict(flat(root))


def crd() -> str:
    columns = {
        "Versions": ("integer", ".status.versions"),
        "Warm": ("integer", ".status.warmPods"),
        "Pods": ("integer", ".status.pods"),
    }
    about = "Schemas and prefixes for the registry, and the pods to warm with them."
    return _crd((KIND, PLURAL, "sreg"), about, Spec, Status, columns)


def adapter_crd() -> str:
    columns = {"Model": ("string", ".spec.model"), "Replicas": ("integer", ".status.replicas")}
    about = "A LoRA adapter, which is kept loaded on enough engines for its traffic."
    names = adapters.KIND, adapters.PLURAL, "lora"
    return _crd(names, about, adapters.AdapterSpec, adapters.AdapterStatus, columns)


def _crd(
    called: tuple[str, str, str],
    description: str,
    spec: type[BaseModel],
    reported: type[BaseModel],
    own_columns: dict[str, tuple[str, str]],
) -> str:
    group, version = API_VERSION.split("/")
    kind, plural, short = called
    columns = {
        "Ready": ("string", '.status.conditions[?(@.type=="Ready")].status'),
        "Degraded": ("string", '.status.conditions[?(@.type=="Degraded")].status'),
        **own_columns,
        "Age": ("date", ".metadata.creationTimestamp"),
    }
    # With this default, Helm waits until the operator has seen the resource.
    status = schema_of(reported) | {"default": {"observedGeneration": -1}}
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": schema_of(spec), "status": status},
    }
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": form, "jsonPath": path} for name, (form, path) in columns.items()
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short]}
    document = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [served]},
    }
    return GENERATED + yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, width=100)


def values_schema() -> str:
    def strict(node: Any, is_entry: bool = False) -> Any:
        """A map may leave out what values.yaml fills in. An entry of a list has no such help."""
        dropped = ("default", "description", *(() if is_entry else ("required",)))
        node = {k: v for k, v in node.items() if k not in dropped and not k.startswith("x-")}
        if "properties" in node:
            parts = node["properties"].items()
            node["properties"] = {name: strict(part, is_entry) for name, part in parts}
            node["additionalProperties"] = False
        if "items" in node:
            node["items"] = strict(node["items"], is_entry=True)
        if isinstance(node.get("additionalProperties"), dict):
            node["additionalProperties"] = strict(node["additionalProperties"])
        return node

    schema = strict(schema_of(Values))
    schema["properties"]["pools"]["additionalProperties"] = {"$ref": "#/properties/poolDefaults"}
    # With null, a later values file takes a pool out.
    schema["properties"]["poolDefaults"]["type"] = ["object", "null"]
    return json.dumps(schema, indent=1) + "\n"


def fields_of(values: BaseModel, *path: str) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Each field's path, meaning and value. A section comes before its fields."""
    dumped = values.model_dump(mode="json", by_alias=True)
    fields = type(values).model_fields
    own = vars(type(values)).get("__annotations__", {})
    for name in [*own, *(inherited for inherited in fields if inherited not in own)]:
        value, key = getattr(values, name), fields[name].alias or name
        is_section = isinstance(value, BaseModel)
        yield (*path, key), fields[name].description or "", value if is_section else dumped[key]
        if is_section:
            yield from fields_of(value, *path, key)


def values_file() -> str:
    lines = [GENERATED.rstrip()]
    for (*parents, key), meaning, value in fields_of(Values()):
        entry = f"{key}:" if isinstance(value, BaseModel) else _yaml({key: value})
        indent = "  " * len(parents)
        comment = textwrap.wrap(
            meaning, 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
        )
        lines += [*([] if parents else [""]), *comment, textwrap.indent(entry, indent)]
    return "\n".join(lines) + "\n"


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False).rstrip()
