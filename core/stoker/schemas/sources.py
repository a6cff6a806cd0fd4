"""Read a schema from a JSON or YAML file, or from a Pydantic model."""

import importlib
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from stoker.errors import first_line
from stoker.runtime.files import read_text
from stoker.schemas.text import SchemaError, check_document, parse

_MODEL = re.compile(r"[\w.]+:[\w.]+")


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain values. In 1.1, `no` is false, `1e3` is text and `2024-01-01` is a date."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        if len(set(names)) < len(names):
            raise SchemaError(f"a key appears twice in the map at line {node.start_mark.line + 1}")
        self.flatten_mapping(node)
        return {str(key.value): self.construct_object(value, deep) for key, value in node.value}


for _tag, _form in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_form})$"), None)


def load(source: str | Path) -> Any:
    """`source` is a file, `-` for standard input, or `package.module:Model`."""
    return only(load_all(source), source)


def load_all(source: str | Path) -> list[Any]:
    """Each document of the source. A file of Kubernetes manifests has several."""
    path = Path(source)
    try:
        if _MODEL.fullmatch(str(source)) and not path.exists():
            return [_from_model(str(source))]
        text, suffix = read_text(path), path.suffix.lower()
        return [parse(text)] if suffix == ".json" else _documents(text, suffix in (".yaml", ".yml"))
    except SchemaError as error:
        raise SchemaError(f"{source}: {error}") from None


def from_text(text: str, is_yaml: bool = False) -> Any:
    """JSON if it opens like JSON, else YAML."""
    return only(_documents(text, is_yaml), "the text")


def only(documents: list[Any], source: str | Path) -> Any:
    if len(documents) > 1:
        raise SchemaError(f"{source} holds {len(documents)} YAML documents, and one is expected")
    return documents[0] if documents else None


def _documents(text: str, is_yaml: bool) -> list[Any]:
    if not is_yaml and text.lstrip()[:1] == "{":
        return [parse(text)]
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SchemaError(f"not valid YAML: {' '.join(str(error).split())}") from None
    for document in documents:
        check_document(document)
    return documents


def _from_model(name: str) -> Any:
    from pydantic import TypeAdapter

    from stoker.schemas.python_types import schema_of

    module, _, attributes = name.partition(":")
    sys.path.insert(0, "")
    try:
        model: Any = reduce(getattr, attributes.split("."), importlib.import_module(module))
        check_document(schema := schema_of(TypeAdapter(model)))
        return schema
    except Exception as error:
        raise SchemaError(f"cannot load the model: {first_line(error)}") from None
    finally:
        sys.path.remove("")
