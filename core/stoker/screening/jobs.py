"""The child process that works on schemas. It reads one JSON job a line, and answers each."""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jsonschema_rs import Validator

from stoker.schemas.compatibility import first_break
from stoker.schemas.differences import differences
from stoker.schemas.grammar import relax, show
from stoker.schemas.linting import mistakes
from stoker.schemas.modes import Kind
from stoker.schemas.normal import normalize
from stoker.schemas.patterns import check_ebnf, check_regex
from stoker.schemas.text import SchemaError, parse, spell
from stoker.schemas.union import tool_union
from stoker.schemas.validation import draft_of, first_fault, validator
from stoker.schemas.wrappers import refuse_wrapper

_MEMORY_BYTES = 2**30
_MAX_WARNINGS = 50


def prepare(kind: str, text: str) -> dict[str, Any]:
    if kind != Kind.JSON:
        (check_regex if kind == Kind.REGEX else check_ebnf)(text)
        spaces = ["the regex begins or ends with white space, which the model must then write"]
        return {"text": text, "grammar": text, "warnings": spaces if text != text.strip() else []}
    refuse_wrapper(schema := parse(text))
    root = normalize(schema)
    _validator(kind, text := spell(schema))
    relaxed, relaxations = relax(root)
    findings = [*mistakes(schema, root), *differences(root, relaxed, relaxations)]
    found = [finding for finding in findings if finding.level == "warning"]
    # It is only advice, but it changes what a model can say, and not everyone runs lint.
    found += [finding for finding in findings if finding.rule == "no-escapes"]
    warnings = [f"{finding.path}: {finding.message}" for finding in found[:_MAX_WARNINGS]]
    return {"text": text, "grammar": spell(relaxed), "warnings": warnings}


def as_json(text: str) -> str:
    from stoker.schemas.sources import from_text

    return spell(from_text(text))


def union(parameters: dict[str, Any]) -> str:
    return show(tool_union(parameters)).text


def compare(old: str, new: str, mode: str) -> Any:
    return first_break(json.loads(old), json.loads(new), mode)


def validate(kind: str, text: str, value: Any) -> Any:
    return first_fault(_validator(kind, text), value)


@lru_cache(maxsize=256)
def _validator(kind: str, text: str) -> Validator:
    schema = json.loads(text) if kind == Kind.JSON else {"pattern": f"^(?:{text})$"}
    return validator(schema, draft_of(schema))


def main() -> None:
    jobs: list[Callable[..., Any]] = [prepare, as_json, union, compare, validate]
    by_name = {job.__name__: job for job in jobs}
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent may still be draining
    print(flush=True)
    for line in sys.stdin:
        seconds, name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # ends the process, in native code too
        try:
            answer = {"result": by_name[name](*arguments)}
        except SchemaError as error:
            answer = {"refused": str(error)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
