"""Keep the registry as the resources declare it: observe, plan, apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from stoker.kube.api import Kube
from stoker.registry.records import Record, RegistryError
from stoker.registry.service import Registry
from stoker.schemas.text import SchemaError
from stoker_operator.registry.claims import Claims, ConfigMaps
from stoker_operator.registry.plan import Claim, Plan, Step, plan_registry
from stoker_operator.resource import SchemaRegistry

_AUDIT_SECONDS = 30
_RETRY_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Outcome:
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
    def __init__(self, kube: Kube, registry: Registry) -> None:
        #: None until the first plan has been made.
        self.outcome: Outcome | None = None
        self._namespace = kube.namespace
        self._registry = registry
        self._config_maps = ConfigMaps(kube)
        self._claims = Claims(registry)
        self._objections: dict[Step, str | None] = {}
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
        before = self.outcome or Outcome()
        digests = {
            r.metadata.uid: before.digests.get(r.metadata.uid, r.status.digests) for r in resources
        }
        claims = await self._claims.of(resources, self._config_maps.data, digests)
        plan = await self._plan(claims)
        self.outcome = Outcome(resources, copy.records | plan.records, plan.problems, digests)

        async def planned() -> Mapping[str, Record]:
            nonlocal plan
            plan = await self._plan(claims)
            for claim in claims:
                if problem := copy.unreadable(claim.key):
                    plan.records.pop(claim.key, None)
                    plan.problems[claim.owner].append(problem)
            return plan.records

        failure = None
        try:
            await copy.sync(whole=is_due)
            await copy.update(planned)
            digests = {r.metadata.uid: plan.digests.get(r.owner, {}) for r in resources}
        except RegistryError as error:
            failure = str(error)
        records = copy.records | plan.records
        self.outcome = Outcome(resources, records, plan.problems, digests, failure, is_applied=True)
        self._inputs = inputs
        if is_due or failure:
            self._due = monotonic() + (_RETRY_SECONDS if failure else _AUDIT_SECONDS)

    async def _plan(self, claims: Sequence[Claim]) -> Plan:
        if len(self._objections) > 10_000:
            self._objections.clear()
        while True:
            records = self._registry.copy.records
            plan = plan_registry(claims, records, self._namespace, self._objections)
            if not plan.unjudged:
                return plan
            for step in plan.unjudged:
                try:
                    await self._registry.check_follows(*step)
                    self._objections[step] = None
                except (RegistryError, SchemaError) as error:
                    self._objections[step] = str(error)
