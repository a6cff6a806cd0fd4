"""Reads a schema's JSON within limits, and writes it the one way that the engine does."""

import json
import math
from hashlib import sha256
from typing import Any

from stoker.errors import StokerError

MAX_BYTES = 2**20
MAX_DEPTH = 64

Schema = dict[str, Any] | bool


class SchemaError(StokerError):
    """A schema that cannot be used."""


def spell(schema: Any) -> str:
    """The JSON text that SGLang makes of a schema. Its grammar cache is keyed by this string."""
    return json.dumps(schema)


def digest_of(text: str) -> str:
    return "sha256:" + sha256(text.encode(errors="surrogatepass")).hexdigest()


def parse(text: str) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise SchemaError(f"not valid JSON: {error}") from None
    check_document(document)
    return document


def check_document(document: Any) -> None:
    """Refuse what is too deep or too large, and what JSON cannot say."""
    level, values = [document], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += [*value, *value.values()]
            elif isinstance(value, list):
                below += value
            elif isinstance(value, str) and not _is_unicode(value):
                raise SchemaError(
                    f"{value!a:.60} holds half a surrogate pair, and is not a JSON value"
                )
            elif not _is_scalar(value):
                raise SchemaError(f"{value!a:.60} is not a JSON value")
            if values + len(below) > 8 * MAX_BYTES:  # YAML's aliases multiply
                raise SchemaError("the schema has too many values")
        values += len(below)
        if not (level := below):
            return
    raise _too_deep()


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _is_scalar(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, str | int)
        or (type(value) is float and math.isfinite(value))
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise SchemaError(f"the key {name!a:.60} appears twice in one object")
        members[name] = value
    return members


def _too_deep() -> SchemaError:
    return SchemaError(f"the schema nests deeper than {MAX_DEPTH} levels")
