"""From what the resources declare and what the registry holds, to what it should hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stoker.registry.records import EMPTY, MAX_VERSIONS, Record, Version
from stoker.schemas.modes import Kind, Mode


class Claim(NamedTuple):
    """What one resource declares under one name."""

    key: str
    owner: str
    mode: Mode
    #: By number: the screened version, or why there is none.
    versions: Mapping[int, Version | str]
    #: What this resource has stored before, by number.
    digests: Mapping[int, str]


class Step(NamedTuple):
    """A new version after an old one. Whether it may follow is found out elsewhere."""

    name: str
    old: Version
    new: Version
    mode: Mode


@dataclass(slots=True)
class Plan:
    #: Every record that a resource owns or gives up, changed or not.
    records: dict[str, Record] = field(default_factory=dict)
    #: By owner.
    problems: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: By owner, then by `version_name`.
    digests: defaultdict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    #: The plan holds only once there are none of these.
    unjudged: list[Step] = field(default_factory=list)


def version_name(key: str, number: int) -> str:
    return f"{key}@{number}"


def plan_registry(
    claims: Sequence[Claim],
    records: Mapping[str, Record],
    namespace: str,
    objections: Mapping[Step, str | None],
) -> Plan:
    """Of two claims on a free name, the earlier wins."""
    plan = Plan()
    claimed = {(claim.key, claim.owner) for claim in claims}
    for key, record in records.items():
        owner = record.owner or ""
        if owner.startswith(f"{namespace}/") and (key, owner) not in claimed:
            # Left active, it would count as registered through the API, and go to every pod.
            versions = tuple(_deprecated(v) if v.state == "active" else v for v in record.versions)
            plan.records[key] = replace(record, owner=None, versions=versions)
    for claim in claims:
        record = plan.records.get(claim.key) or records.get(claim.key, EMPTY)
        if rival := _rival(claim, record):
            plan.problems[claim.owner].append(f"{claim.key} {rival}")
        elif (wanted := _with_claim(claim, record, objections, plan)).versions:
            plan.records[claim.key] = wanted
    return plan


def _rival(claim: Claim, record: Record) -> str | None:
    if record.owner:
        return None if record.owner == claim.owner else f"belongs to {record.owner}"
    # A name is taken over only where that changes nothing that is in use.
    for stored in record.live:
        declared = claim.versions.get(stored.version)
        is_same = isinstance(declared, Version) and _same(declared, stored)
        if not is_same and (declared or stored.state == "active"):
            return f"is registered already, with a version {stored.version} that is not this one's"
    return None


def _with_claim(
    claim: Claim, record: Record, objections: Mapping[Step, str | None], plan: Plan
) -> Record:
    # What is no longer declared stays readable, and `latest` follows the resource.
    versions = {
        v.version: v if v.version in claim.versions or v.state != "active" else _deprecated(v)
        for v in record.versions
    }
    for number, declared in sorted(claim.versions.items()):
        name, known = version_name(claim.key, number), claim.digests.get(number)
        if isinstance(declared, str):
            problem: str | None = declared
        elif not (problem := _conflict(declared, versions, known)):
            stored = versions.get(number)
            if not stored and not known:
                problem = _objection(claim, declared, versions, objections, plan)
            if not problem:
                # The stored grammar stays, since a later release may spell it otherwise.
                is_intact = stored and _same(stored, declared) and stored.text == declared.text
                kept = stored if stored and is_intact else declared
                versions[number], known = replace(kept, state=declared.state), declared.digest
        if problem:
            plan.problems[claim.owner].append(f"{name}: {problem}")
        if known:
            plan.digests[claim.owner][name] = known
    ordered = tuple(versions[number] for number in sorted(versions))
    return replace(record, owner=claim.owner, compatibility=claim.mode, versions=ordered)


def _conflict(declared: Version, versions: Mapping[int, Version], known: str | None) -> str | None:
    stored, highest = versions.get(declared.version), max(versions, default=0)
    if stored and stored.state == "deleted":
        return "it has been deleted, and a number is never used again"
    if known == declared.digest and (not stored or stored.kind is declared.kind):
        return None  # whatever else the registry holds is drift
    if known or (stored and not _same(stored, declared)):
        following = max(highest, declared.version) + 1
        return f"a version never changes; declare this text as version {following}"
    if not stored and declared.version < highest:
        return f"a new version must be above {highest}"
    if not stored and len(versions) >= MAX_VERSIONS:
        return f"a name holds {MAX_VERSIONS} versions at most"
    return None


def _objection(
    claim: Claim,
    new: Version,
    versions: Mapping[int, Version],
    objections: Mapping[Step, str | None],
    plan: Plan,
) -> str | None:
    live = [number for number, version in versions.items() if version.state != "deleted"]
    if not live or claim.mode is Mode.NONE or new.kind is Kind.PREFIX:
        return None
    step = Step(claim.key.partition("/")[2], versions[max(live)], new, claim.mode)
    if step not in objections:
        plan.unjudged.append(step)
    return objections.get(step)


def _same(one: Version, other: Version) -> bool:
    return (one.kind, one.digest) == (other.kind, other.digest)


def _deprecated(version: Version) -> Version:
    return replace(version, state="deprecated")
