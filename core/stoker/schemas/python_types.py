"""The JSON Schema of a Python type."""

import json
from typing import Any

from pydantic import TypeAdapter

from stoker.schemas.tree import APPLICATORS, walk


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """Pydantic's schema, without the keywords that hold infinity or NaN, which JSON lacks.

    The type itself still has them, so a default of `float("inf")` is applied to the answer.
    """
    schema = adapter.json_schema()
    for node, _ in walk(schema):
        for keyword in node.keys() - APPLICATORS - {"$defs"}:
            try:
                json.dumps(node[keyword], allow_nan=False)
            except ValueError:
                del node[keyword]
    return schema
