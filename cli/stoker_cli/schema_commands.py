"""What each `stoker schema` command does with its flags."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker import schemas
from stoker.errors import StokerError
from stoker.registry.records import RegistryError, key_of
from stoker.runtime.files import read_text
from stoker.schemas.sources import load_all, only
from stoker.schemas.text import digest_of, spell
from stoker_cli.registry_access import call
from stoker_cli.schema_manifests import lint_manifests, objects_in
from stoker_cli.schema_sources import (
    KINDS_BY_SUFFIX,
    checked,
    collection_of,
    fetch,
    read_schema,
    registered,
)

_PLAIN_TEXT = ("regex", "ebnf")


def run_lint(arguments: Namespace) -> int:
    found = [
        (source, finding)
        for source in arguments.sources
        for finding in _findings(arguments, source)
        if finding.rule not in arguments.ignore
    ]
    lines = [
        f"{source}: {f.path}: {f.level} ({f.rule}): {f.message}; {f.remedy}" for source, f in found
    ]
    findings = [{"source": source} | finding._asdict() for source, finding in found]
    _print(arguments, {"findings": findings}, lines or ["no findings"])
    return int(any(arguments.strict or finding.level == "warning" for _, finding in found))


def run_show(arguments: Namespace) -> None:
    version = registered(arguments, arguments.source)
    text, relaxations = schemas.show(read_schema(arguments.source, version), arguments.inline)
    if version and not arguments.inline:
        text = spell(version["schema"])  # as it was stored, by whichever release
    _print(arguments, {"text": text, "digest": digest_of(text), "relaxations": relaxations}, [text])
    _warn(arguments, (f"{path}: left out: {reason}" for path, reason in relaxations.items()))


def run_check(arguments: Namespace) -> int:
    mode = arguments.compatibility
    old, new = (read_schema(s, registered(arguments, s)) for s in (arguments.old, arguments.new))
    found = schemas.check(old, new, mode)
    line = f"not {mode} compatible at {found.path}: {found.reason}" if found else "compatible"
    _print(arguments, {"compatible": not found} | (found._asdict() if found else {}), [line])
    return int(bool(found))


def run_push(arguments: Namespace) -> int:
    kind, text = _text_to_push(arguments)
    options = {
        "kind": kind,
        "compatibility": arguments.compatibility,
        "force": arguments.force and "true",
    }
    query = {name: value for name, value in options.items() if value}
    try:
        route = key_of(collection_of(arguments), arguments.name) + "/dry-run" * arguments.dry_run
        answer = json.loads(call(arguments, "POST", route, query, text.encode()))
    except RegistryError as error:
        if error.status not in (409, 413, 422):
            raise
        details = {"code": error.code, "message": str(error), "path": error.path}
        _print(arguments, {"error": details}, [])
        _warn(arguments, [f"stoker: {error}"])
        return 1
    line = f"{answer['name']}@{answer['version']} {answer['digest']}"
    if arguments.dry_run:
        line += " (dry run: would be new)" if answer["new"] else " (dry run: already there)"
    _print(arguments, answer, [line])
    _warn(arguments, answer["warnings"])
    return 0


def run_get(arguments: Namespace) -> None:
    print(json.dumps(fetch(arguments, arguments.reference), indent=2))


def run_list(arguments: Namespace) -> None:
    answer = json.loads(call(arguments, "GET", collection_of(arguments)))
    _print(arguments, answer, map(_summary, answer["data"]))


def run_deprecate(arguments: Namespace) -> None:
    answer = json.loads(call(arguments, "POST", f"{_version_route(arguments)}/deprecate"))
    _print(arguments, answer, [_summary(answer)])


def run_delete(arguments: Namespace) -> None:
    answer = json.loads(call(arguments, "DELETE", _version_route(arguments)))
    _print(arguments, answer, [_summary(answer)])


def run_export(arguments: Namespace) -> None:
    export = call(arguments, "GET", "export")
    if arguments.file in (None, "-"):
        sys.stdout.buffer.write(export)
        return
    try:
        Path(arguments.file).write_bytes(export)
    except OSError as error:
        raise StokerError(f"cannot write {arguments.file}: {error.strerror}") from None


def run_import(arguments: Namespace) -> None:
    answer = json.loads(
        call(arguments, "POST", "import", body=read_text(Path(arguments.file)).encode())
    )
    _print(arguments, answer, [f"imported {answer['records']} names"])


def run_release(arguments: Namespace) -> None:
    route = (
        ("DELETE", f"quarantine/{arguments.digest}") if arguments.digest else ("GET", "quarantine")
    )
    answer = json.loads(call(arguments, *route))
    lines = [" ".join([held["digest"], *held["schemas"]]) for held in answer["data"]]
    _print(arguments, answer, lines or ["nothing is in quarantine"])


def _findings(arguments: Namespace, source: str) -> list[schemas.Finding]:
    if version := registered(arguments, source):
        return schemas.lint(read_schema(source, version))
    if objects_in(documents := load_all(source)):
        return list(lint_manifests(documents))
    if any(isinstance(each, dict) and "apiVersion" in each for each in documents):
        raise StokerError(f"{source} has manifests, and none whose kind is SchemaRegistry")
    return schemas.lint(checked(source, only(documents, source)))


def _text_to_push(arguments: Namespace) -> tuple[str | None, str]:
    """Its kind, if that is known, and the text."""
    path = Path(arguments.source)
    kind = arguments.kind or KINDS_BY_SUFFIX.get(path.suffix.lower())
    if version := registered(arguments, arguments.source):
        kind = None if arguments.prefix else version["kind"]
        content = version["prefix" if arguments.prefix else "original"]
    else:
        content = read_text(path) if kind in _PLAIN_TEXT else schemas.load(arguments.source)
    if kind in _PLAIN_TEXT:
        return kind, content
    return kind, json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def _version_route(arguments: Namespace) -> str:
    name, _, version = arguments.reference.partition("@")
    if not version:
        arguments.parser.error(f"name the version too, as in {name}@1")
    return f"{key_of(collection_of(arguments), name)}/{version}"


def _summary(entry: dict[str, Any]) -> str:
    versions = (
        f"{v['version']} ({v['state']})".removesuffix(" (active)") for v in entry["versions"]
    )
    return f"{entry['name']} [{entry['compatibility']}]: {', '.join(versions)}"


def _print(arguments: Namespace, document: Any, lines: Iterable[str]) -> None:
    for line in [json.dumps(document)] if arguments.json else lines:
        print(_printable(line))


def _warn(arguments: Namespace, lines: Iterable[str]) -> None:
    for line in () if arguments.json else lines:
        print(_printable(line), file=sys.stderr)


def _printable(line: str) -> str:
    """A property's name must not be able to drive the terminal."""
    return line if line.isprintable() else ascii(line)[1:-1]
