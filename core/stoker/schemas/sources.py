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
    path = Path(source)
    try:
        if _MODEL.fullmatch(str(source)) and not path.exists():
            return _from_model(str(source))
        text, suffix = read_text(path), path.suffix.lower()
        return parse(text) if suffix == ".json" else from_text(text, suffix in (".yaml", ".yml"))
    except SchemaError as error:
        raise SchemaError(f"{source}: {error}") from None


def from_text(text: str, is_yaml: bool = False) -> Any:
    """JSON if it opens like JSON, else YAML."""
    if not is_yaml and text.lstrip()[:1] == "{":
        return parse(text)
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SchemaError(f"not valid YAML: {' '.join(str(error).split())}") from None
    check_document(document)
    return document


def _from_model(name: str) -> Any:
    from pydantic import TypeAdapter

    module, _, attributes = name.partition(":")
    sys.path.insert(0, "")
    try:
        model: Any = reduce(getattr, attributes.split("."), importlib.import_module(module))
        return TypeAdapter(model).json_schema()
    except Exception as error:
        raise SchemaError(f"cannot load the model: {first_line(error)}") from None
    finally:
        sys.path.remove("")
