"""The schemas that a tenant may change with its own key."""

from stoker.registry.service import Registry
from stoker_router.http.errors import RouterError
from stoker_router.tenancy.tenant import Tenant

#: A name that ends with * stands for any number, and every router holds them all in memory.
MOST_NAMES = 1000


def authorize_change(tenant: Tenant, path: str, registry: Registry) -> None:
    """`path` is what follows `/v1/`, as `stoker.registry.api.answer` will get it."""
    collection, name, *_ = *path.split("/"), ""
    if collection != "schemas" or not _owns(tenant, name):
        owned = ", ".join(tenant.schemas)[:500] or "none"
        problem = f"this key may change only its own schemas ({owned}); others need the admin token"
        raise RouterError(403, "schema_not_owned", problem)
    tenant.count_request()
    names = [each for each, _ in registry.copy.of("schemas") if _owns(tenant, each)]
    if len(names) >= MOST_NAMES and name not in names:
        problem = f"a tenant may register {MOST_NAMES:,} names; more need the admin token"
        raise RouterError(403, "too_many_schemas", problem)


def _owns(tenant: Tenant, name: str) -> bool:
    return any(
        name.startswith(owned[:-1]) if owned.endswith("*") else name == owned
        for owned in tenant.schemas
    )
