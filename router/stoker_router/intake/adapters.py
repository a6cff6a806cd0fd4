"""The rules for a request that names a LoRA adapter, in `model` or in `lora_path`."""

from collections.abc import Set
from typing import Any

from stoker.wire.apis import Shape
from stoker_router.http.errors import RouterError
from stoker_router.proxy.call import Call


def apply_adapter_rules(call: Call, fields: dict[str, Any], retired: Set[str]) -> dict[str, Any]:
    """Refuses what may not be served, sets the call's adapter, and returns the body's edits."""
    given = fields.get("lora_path")
    for name in (call.adapter, *(given if isinstance(given, list) else [given])):
        if isinstance(name, str) and name:
            _check(call, name.strip(), retired)  # the engine strips it too
    if not call.adapter:
        is_applied = isinstance(given, str) and call.api.shape is not Shape.MESSAGES
        call.adapter = str(given) if is_applied else ""
    elif call.api.shape is Shape.GENERATE and given != call.adapter:  # it reads no `model`
        return {"lora_path": call.adapter}
    return {}


def _check(call: Call, name: str, retired: Set[str]) -> None:
    if not call.tenant.may_use(name):
        raise RouterError(403, "model_not_allowed", f"this key may not use {name[:200]!a}")
    if name in retired and not call.model.replicas_with(name):
        # An engine would load it again, from where it last found it.
        raise RouterError(404, "model_not_found", f"the adapter {name} is no longer declared")
    if call.api.shape is Shape.RESPONSES:
        problem = f"SGLang would run the base model on {call.api.path}; use chat for an adapter"
        raise RouterError(400, "adapter_unsupported", problem)
