"""Keep the registry as the resources declare it: observe, plan, apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from stoker.kube.api import Kube
from stoker.registry.records import Record, RegistryError
from stoker.registry.service import Registry
from stoker.schemas.text import SchemaError
from stoker_operator.registry.declarations import ConfigMaps, DeclarationReader
from stoker_operator.registry.plan import Declaration, Plan, VersionChange, plan_registry
from stoker_operator.resource import SchemaRegistry

# How often the whole registry is read, to find edits made behind its back. Each read costs Redis a
# scan of every record.
_AUDIT_SECONDS = 30
_RETRY_SECONDS = 2


@dataclass(frozen=True, slots=True)
class ReconcileResult:
    """What the last pass found, for warming and for the resources' status."""

    resources: Sequence[SchemaRegistry] = ()
    #: The registry as it should be. Warming goes by this, so it needs no Redis.
    records: Mapping[str, Record] = field(default_factory=dict)
    problems: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: By uid: what each resource is known to have stored.
    digests: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: Why the plan could not be stored.
    failure: str | None = None
    is_applied: bool = False


class Reconciler:
    """Writes what the resources declare to the registry, and repairs drift."""

    def __init__(self, kube: Kube, registry: Registry) -> None:
        #: None until the first plan has been made.
        self.result: ReconcileResult | None = None
        self._namespace = kube.namespace
        self._registry = registry
        self._config_maps = ConfigMaps(kube)
        self._reader = DeclarationReader(registry)
        self._incompatibilities: dict[VersionChange, str | None] = {}
        self._specs: object = None
        self._inputs: object = None
        self._due = 0.0

    async def step(self, resources: Sequence[SchemaRegistry]) -> None:
        """Does nothing unless something has changed, or it is time to look for drift."""
        copy = self._registry.copy
        resources = sorted(resources, key=lambda r: (r.metadata.creation_timestamp, r.owner))
        specs = [(resource.metadata.uid, resource.metadata.generation) for resource in resources]
        await self._config_maps.refresh(resources, specs != self._specs)
        self._specs = specs
        is_due = monotonic() >= self._due
        if (inputs := (specs, self._config_maps.data, copy.changes)) == self._inputs and not is_due:
            return
        before = self.result or ReconcileResult()
        digests = {
            r.metadata.uid: before.digests.get(r.metadata.uid, r.status.digests) for r in resources
        }
        declarations = await self._reader.read(resources, self._config_maps.data, digests)
        plan = await self._plan(declarations)
        self.result = ReconcileResult(
            resources, copy.records | plan.records, plan.problems, digests
        )

        async def planned() -> Mapping[str, Record]:
            nonlocal plan
            plan = await self._plan(declarations)
            for declaration in declarations:
                if problem := copy.unreadable(declaration.key):
                    plan.records.pop(declaration.key, None)
                    plan.problems[declaration.owner].append(problem)
            return plan.records

        failure = None
        try:
            await copy.sync(whole=is_due)
            await copy.update(planned)
            digests = {r.metadata.uid: plan.digests.get(r.owner, {}) for r in resources}
        except RegistryError as error:
            failure = str(error)
        records = copy.records | plan.records
        self.result = ReconcileResult(
            resources, records, plan.problems, digests, failure, is_applied=True
        )
        self._inputs = inputs
        if is_due or failure:
            self._due = monotonic() + (_RETRY_SECONDS if failure else _AUDIT_SECONDS)

    async def _plan(self, declarations: Sequence[Declaration]) -> Plan:
        if len(self._incompatibilities) > 10_000:
            self._incompatibilities.clear()
        while True:
            records = self._registry.copy.records
            plan = plan_registry(declarations, records, self._namespace, self._incompatibilities)
            if not plan.unchecked:
                return plan
            for change in plan.unchecked:
                try:
                    await self._registry.check_follows(*change)
                    self._incompatibilities[change] = None
                except (RegistryError, SchemaError) as error:
                    self._incompatibilities[change] = str(error)
