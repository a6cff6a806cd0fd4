"""Work out what the registry should hold, from the resources and what it holds now."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stoker.registry.records import EMPTY, MAX_VERSIONS, Record, Version
from stoker.schemas.modes import Kind, Mode


class Declaration(NamedTuple):
    """The versions that one resource declares under one name."""

    key: str
    owner: str
    mode: Mode
    #: By number: the screened version, or why there is none.
    versions: Mapping[int, Version | str]
    #: What this resource has stored before, by number.
    digests: Mapping[int, str]


class VersionChange(NamedTuple):
    """A new version and the one before it, which must be checked for compatibility."""

    name: str
    old: Version
    new: Version
    mode: Mode


@dataclass(slots=True)
class Plan:
    """The records to store, and what was refused."""

    #: Every record that a resource owns or gives up, changed or not.
    records: dict[str, Record] = field(default_factory=dict)
    #: By owner.
    problems: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: By owner, then by `version_name`.
    digests: defaultdict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    #: Changes whose compatibility is not known yet. Check them, and plan again.
    unchecked: list[VersionChange] = field(default_factory=list)


def version_name(key: str, number: int) -> str:
    return f"{key}@{number}"


def plan_registry(
    declarations: Sequence[Declaration],
    records: Mapping[str, Record],
    namespace: str,
    incompatibilities: Mapping[VersionChange, str | None],
) -> Plan:
    """When two resources declare a name that has no owner, the earlier one gets it."""
    plan = Plan()
    declared_names = {(declaration.key, declaration.owner) for declaration in declarations}
    for key, record in records.items():
        owner = record.owner or ""
        if owner.startswith(f"{namespace}/") and (key, owner) not in declared_names:
            # Left active, it would count as registered through the API, and go to every pod.
            versions = tuple(_deprecated(v) if v.state == "active" else v for v in record.versions)
            plan.records[key] = replace(record, owner=None, versions=versions)
    for declaration in declarations:
        record = plan.records.get(declaration.key) or records.get(declaration.key, EMPTY)
        if conflict := _ownership_conflict(declaration, record):
            plan.problems[declaration.owner].append(f"{declaration.key} {conflict}")
        elif (wanted := _with_declaration(declaration, record, incompatibilities, plan)).versions:
            plan.records[declaration.key] = wanted
    return plan


def _ownership_conflict(declaration: Declaration, record: Record) -> str | None:
    if record.owner:
        return None if record.owner == declaration.owner else f"belongs to {record.owner}"
    # A name is taken over only where that changes nothing that is in use.
    for stored in record.live:
        declared = declaration.versions.get(stored.version)
        is_same = isinstance(declared, Version) and _same(declared, stored)
        if not is_same and (declared or stored.state == "active"):
            return f"is registered already, with a version {stored.version} that is not this one's"
    return None


def _with_declaration(
    declaration: Declaration,
    record: Record,
    incompatibilities: Mapping[VersionChange, str | None],
    plan: Plan,
) -> Record:
    # What is no longer declared stays readable, and `latest` follows the resource.
    versions = {
        v.version: v if v.version in declaration.versions or v.state != "active" else _deprecated(v)
        for v in record.versions
    }
    for number, declared in sorted(declaration.versions.items()):
        name, known = version_name(declaration.key, number), declaration.digests.get(number)
        if isinstance(declared, str):
            problem: str | None = declared
        elif not (problem := _conflict(declared, versions, known)):
            stored = versions.get(number)
            if not stored and not known:
                problem = _incompatibility(declaration, declared, versions, incompatibilities, plan)
            if not problem:
                # The stored grammar stays, since a later release may spell it otherwise.
                is_intact = stored and _same(stored, declared) and stored.text == declared.text
                kept = stored if stored and is_intact else declared
                versions[number], known = replace(kept, state=declared.state), declared.digest
        if problem:
            plan.problems[declaration.owner].append(f"{name}: {problem}")
        if known:
            plan.digests[declaration.owner][name] = known
    ordered = tuple(versions[number] for number in sorted(versions))
    return replace(
        record, owner=declaration.owner, compatibility=declaration.mode, versions=ordered
    )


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


def _incompatibility(
    declaration: Declaration,
    new: Version,
    versions: Mapping[int, Version],
    incompatibilities: Mapping[VersionChange, str | None],
    plan: Plan,
) -> str | None:
    live = [number for number, version in versions.items() if version.state != "deleted"]
    if not live or declaration.mode is Mode.NONE or new.kind is Kind.PREFIX:
        return None
    change = VersionChange(
        declaration.key.partition("/")[2], versions[max(live)], new, declaration.mode
    )
    if change not in incompatibilities:
        plan.unchecked.append(change)
    return incompatibilities.get(change)


def _same(one: Version, other: Version) -> bool:
    return (one.kind, one.digest) == (other.kind, other.digest)


def _deprecated(version: Version) -> Version:
    return replace(version, state="deprecated")
