"""What a command's SCHEMA may be: a file, a Pydantic model, or a version in the registry."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from stoker import schemas
from stoker.errors import StokerError
from stoker.registry.records import NAME, key_of
from stoker.schemas.normal import normalize
from stoker.schemas.wrappers import refuse_wrapper
from stoker_cli.registry_access import call

KINDS_BY_SUFFIX = {".regex": "regex", ".ebnf": "ebnf", ".gbnf": "ebnf"}
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".gz", *KINDS_BY_SUFFIX)


def collection_of(arguments: Namespace) -> str:
    return "prefixes" if getattr(arguments, "prefix", False) else "schemas"


def fetch(arguments: Namespace, reference: str) -> dict[str, Any]:
    """A version, as `GET /v1/schemas/NAME/VERSION` describes it."""
    name, _, version = reference.partition("@")
    route = f"{key_of(collection_of(arguments), name)}/{version or 'latest'}"
    return dict(json.loads(call(arguments, "GET", route)))


def registered(arguments: Namespace, source: str) -> dict[str, Any] | None:
    """The version that `source` names, unless it is a file or looks like one."""
    name = source.partition("@")[0]
    if (
        not NAME.fullmatch(name)
        or source.lower().endswith(_FILE_SUFFIXES)
        or Path(source).is_file()
    ):
        return None
    try:
        return fetch(arguments, source)
    except StokerError as error:
        raise StokerError(f"there is no file {source}, and in the registry: {error}") from None


def read_schema(source: str, version: dict[str, Any] | None) -> Any:
    """`version` is what `registered` gave for this source."""
    if version and version["kind"] != "json":
        raise StokerError(f"{source} is of the kind {version['kind']}, and not a JSON Schema")
    return checked(source, version["original"] if version else schemas.load(source))


def checked(source: str, schema: Any) -> Any:
    """Checks the schema here, so that an error names its source."""
    try:
        refuse_wrapper(schema)
        normalize(schema)
    except schemas.SchemaError as error:
        raise schemas.SchemaError(f"{source}: {error}") from None
    return schema
