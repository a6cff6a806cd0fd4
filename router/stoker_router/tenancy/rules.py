"""What keeps one tenant's requests from reaching into another's."""

import os
import re
from hashlib import sha256
from typing import Any

from xxhash import xxh3_64_hexdigest

from stoker.prompts.dialect import Release, version_number
from stoker.wire.apis import TENANT_SALT, Api, Shape
from stoker.wire.reports import ServerInfo
from stoker_router.http.errors import RouterError
from stoker_router.tenancy.tenant import Tenant

# The engine's own parts send these. They name another request's image, adapter or cache.
_INTERNAL_FIELDS = ("mm_hashes", "mm_content_hashes", "lora_id", "kv_hints", "http_worker_ipc")
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{12})([0-9a-f]{32})")
# Marks an id that has an owner. One without it is open to whoever knows it.
_OWNED = "000001"


def salt_edits(tenant: Tenant, fields: dict[str, Any]) -> dict[str, Any]:
    given = fields.get("cache_salt")
    if not tenant.is_isolated:
        if given and TENANT_SALT in str(given):
            raise RouterError(400, "invalid_cache_salt", f"{TENANT_SALT} is the router's own")
        return {}
    salts = given if isinstance(given, list) else [given]
    if not salts or not all(isinstance(salt, str | None) for salt in salts):
        raise RouterError(400, "invalid_cache_salt", "`cache_salt` must be a string")
    salts = [f"{TENANT_SALT}{_signed(tenant, 'cache')[:32]}:{salt or ''}" for salt in salts]
    return {"cache_salt": salts if isinstance(given, list) else salts[0]}


def require_isolation(api: Api, engine: ServerInfo) -> None:
    """Raises unless this engine takes a salt on the route, or keeps no cache to share."""
    if api.takes_salt or not api.computes or engine.disable_radix_cache:
        return
    needed = "--disable-radix-cache"
    if api.shape is Shape.MESSAGES:
        if (version_number(engine.version) or ()) >= Release.V1_0_1.value:
            return
        needed = f"version {Release.V1_0_1}, or {needed}"
    problem = f"this tenant's cache is isolated; on {api.path}, SGLang needs {needed} for that"
    raise RouterError(403, "isolation_unsupported", problem)


def priority_edits(
    tenant: Tenant, api: Api, fields: dict[str, Any], engine: ServerInfo
) -> dict[str, Any]:
    """The tenant's priority, unless the client asks for a lower one."""
    asked = fields.get("priority")
    if api.shape is Shape.MESSAGES:  # it has no such field
        return {}
    sign = -1 if engine.schedule_low_priority_values_first else 1
    if type(asked) is int and sign * asked <= tenant.share.priority:
        return {}
    return {"priority": sign * tenant.share.priority}


def refuse_internal_fields(fields: dict[str, Any]) -> None:
    for name in _INTERNAL_FIELDS:
        if fields.get(name) is not None:
            raise RouterError(400, "internal_field", f"`{name}` is not for the engine's clients")


def new_response_id(tenant: Tenant, replica: str) -> str:
    """A stored response lives on one replica. Its id names that and its owner, for every router."""
    nonce = os.urandom(8).hex()
    return f"resp_{replica_mark(replica)}{_OWNED}{nonce}{_signed(tenant, nonce)[:10]}"


def replica_mark(name: str) -> str:
    return xxh3_64_hexdigest(name.encode())[:12]


def mark_in(response_id: Any, tenant: Tenant) -> str | None:
    """None for another tenant's response, as for one that was never made."""
    match = _RESPONSE_ID.fullmatch(response_id) if isinstance(response_id, str) else None
    if not match:
        return None
    kind, nonce, owner = match[2][:6], match[2][6:22], match[2][22:]
    return match[1] if kind != _OWNED or owner == _signed(tenant, nonce)[:10] else None


def _signed(tenant: Tenant, text: str) -> str:
    return sha256(f"{text}:{tenant.identity}".encode()).hexdigest()
