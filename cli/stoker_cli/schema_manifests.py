"""Lints what SchemaRegistry manifests declare, and finds what the operator would refuse."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from stoker.registry.prefixes import new_prefix
from stoker.registry.service import trimmed
from stoker.schemas import Finding, Mode, SchemaError, check, lint
from stoker.schemas.modes import Kind
from stoker.schemas.patterns import check_ebnf, check_regex
from stoker.schemas.sources import from_text
from stoker.schemas.text import spell
from stoker_operator.resource import KIND, Entry, Spec

ConfigMaps = dict[str, Any]


def objects_in(documents: list[Any], kind: str = KIND) -> list[dict[str, Any]]:
    """The Kubernetes objects of this kind, also from a `List` as kubectl prints one."""
    objects = []
    for document in documents:
        match document:
            case {"kind": "List" | "SchemaRegistryList", "items": list(items)}:
                objects += objects_in(items, kind)
            case {"kind": str(found)} if found == kind:
                objects.append(document)
    return objects


def lint_manifests(documents: list[Any]) -> Iterator[Finding]:
    """A path is a resource's field, or a version and a place in it: `schemas/invoice@2#/type`."""
    config_maps: ConfigMaps = {}
    for config_map in objects_in(documents, "ConfigMap"):
        match config_map:
            case {"metadata": {"name": str(name)}, "data": dict(data)}:
                config_maps[name] = data
    for resource in objects_in(documents):
        try:
            spec = Spec.model_validate(resource.get("spec"), extra="forbid", by_name=False)
        except ValidationError as error:
            for each in error.errors():
                yield _refused(".".join(map(str, ("spec", *each["loc"]))), each["msg"])
        else:
            yield from _lint_spec(spec, config_maps)


def _lint_spec(spec: Spec, config_maps: ConfigMaps) -> Iterator[Finding]:
    by_name: defaultdict[str, list[tuple[Kind, Entry]]] = defaultdict(list)
    for schema in spec.schemas:
        by_name[f"schemas/{schema.name}"].append((Kind(schema.kind), schema))
    for prefix in spec.prefixes:
        by_name[f"prefixes/{prefix.name}"].append((Kind.PREFIX, prefix))
    for name, entries in by_name.items():
        entries.sort(key=lambda pair: pair[1].version)
        yield from _lint_versions(name, entries, spec.compatibility, config_maps)


def _lint_versions(
    name: str, entries: list[tuple[Kind, Entry]], mode: Mode, config_maps: ConfigMaps
) -> Iterator[Finding]:
    seen: set[str] = set()
    #: The last version that the operator would store, and its content.
    previous: tuple[str, Any] | None = None
    for kind, entry in entries:
        label = f"{name}@{entry.version}"
        if label in seen:
            yield _refused(label, "this version is declared twice")
            continue
        seen.add(label)
        if entry.text is None and entry.config_map and entry.config_map.name not in config_maps:
            message = f"the ConfigMap {entry.config_map.name} is not in this file"
            yield Finding("unchecked", "advice", label, message, "lint one file that has both")
            previous = None
            continue
        try:
            content = _content(kind, _text(entry, config_maps))
            findings = lint(content) if kind is Kind.JSON else []
        except SchemaError as error:
            yield _refused(label, str(error))
            continue
        yield from (finding._replace(path=label + finding.path) for finding in findings)
        if previous and kind is not Kind.PREFIX and (found := _break(previous[1], content, mode)):
            message = f"not {mode} compatible with {previous[0]}: {found[1]}"
            remedy = "give it a new name, or set compatibility to none"
            yield Finding("incompatible", "warning", label + found[0], message, remedy)
        else:
            previous = label, content


def _text(entry: Entry, config_maps: ConfigMaps) -> str:
    if (entry.text is None) == (entry.config_map is None):
        raise SchemaError("give either text or configMap")
    if not (source := entry.config_map):
        return entry.text or ""
    if not isinstance(text := config_maps[source.name].get(source.key), str):
        raise SchemaError(f"the ConfigMap {source.name} has no text under {source.key}")
    return text


def _content(kind: Kind, text: str) -> Any:
    """A schema's or a prefix's document, or the text of a regex or a grammar."""
    text = trimmed(kind, text)
    if kind in (Kind.REGEX, Kind.EBNF):
        (check_regex if kind is Kind.REGEX else check_ebnf)(text)
        return text
    document = from_text(text)
    if kind is Kind.PREFIX:
        new_prefix(spell(document))
    return document


def _break(old: Any, new: Any, mode: Mode) -> tuple[str, str] | None:
    if isinstance(old, str) or isinstance(new, str):
        return None if mode is Mode.NONE else ("", "only JSON Schemas can be compared")
    return check(old, new, mode)


def _refused(path: str, message: str) -> Finding:
    return Finding("refused", "warning", path, message, "correct it before you apply it")
