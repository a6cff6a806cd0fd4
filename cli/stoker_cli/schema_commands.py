"""What each `stoker schema` command does with its flags."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker import schemas
from stoker.errors import StokerError
from stoker.registry.records import RegistryError
from stoker.runtime.files import read_text
from stoker.schemas.normal import normalize
from stoker.schemas.text import digest_of
from stoker_cli.registry_access import call


def run_lint(arguments: Namespace) -> int:
    found = [(source, f) for source in arguments.sources for f in schemas.lint(_schema(source))]
    lines = [
        f"{source}: {f.path}: {f.level} ({f.rule}): {f.message}; {f.remedy}" for source, f in found
    ]
    findings = [{"source": source} | finding._asdict() for source, finding in found]
    _print(arguments, {"findings": findings}, lines or ["no findings"])
    return int(any(arguments.strict or finding.level == "warning" for _, finding in found))


def run_show(arguments: Namespace) -> None:
    text, relaxations = schemas.show(_schema(arguments.source), arguments.inline)
    _print(arguments, {"text": text, "digest": digest_of(text), "relaxations": relaxations}, [text])
    _warn(arguments, (f"{path}: left out: {reason}" for path, reason in relaxations.items()))


def run_check(arguments: Namespace) -> int:
    mode = arguments.compatibility
    found = schemas.check(_schema(arguments.old), _schema(arguments.new), mode)
    line = f"not {mode} compatible at {found.path}: {found.reason}" if found else "compatible"
    _print(arguments, {"compatible": not found} | (found._asdict() if found else {}), [line])
    return int(bool(found))


def run_push(arguments: Namespace) -> int:
    path = Path(arguments.source)
    kind = arguments.kind or {".regex": "regex", ".ebnf": "ebnf", ".gbnf": "ebnf"}.get(
        path.suffix.lower()
    )
    if kind in ("regex", "ebnf"):
        text = read_text(path)
    else:
        text = json.dumps(schemas.load(arguments.source), ensure_ascii=False, separators=(",", ":"))
    query = {"kind": kind, "compatibility": arguments.compatibility}
    try:
        route = f"{_collection(arguments)}/{arguments.name}"
        answer = json.loads(
            call(arguments, "POST", route, {k: v for k, v in query.items() if v}, text.encode())
        )
    except RegistryError as error:
        if error.status not in (409, 413, 422):
            raise
        details = {"code": error.code, "message": str(error), "path": error.path}
        _print(arguments, {"error": details}, [])
        _warn(arguments, [f"stoker: {error}"])
        return 1
    _print(arguments, answer, [f"{answer['name']}@{answer['version']} {answer['digest']}"])
    _warn(arguments, answer["warnings"])
    return 0


def run_get(arguments: Namespace) -> None:
    name, _, version = arguments.reference.partition("@")
    answer = call(arguments, "GET", f"{_collection(arguments)}/{name}/{version or 'latest'}")
    print(json.dumps(json.loads(answer), indent=2))


def run_list(arguments: Namespace) -> None:
    answer = json.loads(call(arguments, "GET", _collection(arguments)))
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


def _schema(source: str) -> Any:
    """Checked here, so that an error names its file."""
    schema = schemas.load(source)
    try:
        normalize(schema)
    except schemas.SchemaError as error:
        raise schemas.SchemaError(f"{source}: {error}") from None
    return schema


def _collection(arguments: Namespace) -> str:
    return "prefixes" if arguments.prefix else "schemas"


def _version_route(arguments: Namespace) -> str:
    name, _, version = arguments.reference.partition("@")
    if not version:
        arguments.parser.error(f"name the version too, as in {name}@1")
    return f"{_collection(arguments)}/{name}/{version}"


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
