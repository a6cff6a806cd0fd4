"""The file behind `--keys-file`. No error here quotes a key."""

import re
from hashlib import sha256
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stoker.errors import StokerError

FORMAT = 1
MAX_CHARACTERS = 2**20
_MOST_DEPTH = 8
_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,62}", re.ASCII)
_DIGEST = re.compile(r"sha256:(.*)", re.IGNORECASE)
_IS_YAML = re.compile(r"^[ \t]*(?:[{\[]|- |[^#\s].*:(?:\s|$))", re.MULTILINE)

Limit = Annotated[float, Field(ge=1, le=1e15)]


class Entry(BaseModel):
    """One tenant."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    keys: list[str]
    weight: float = Field(default=1, ge=0.01, le=10_000)
    priority: int = Field(default=0, ge=-1000, le=1000)
    models: list[str] | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    isolated: bool | None = None


def digest_of(key: str) -> bytes:
    """A key may be given by its digest, so that the file holds no secret."""
    if not re.fullmatch(r"[!-~]+", key):
        raise StokerError("a key must be printable ASCII, with no spaces")
    if not (given := _DIGEST.fullmatch(key)):
        return sha256(key.encode()).digest()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", given[1]):
        raise StokerError("sha256: must be followed by 64 hex digits")
    return bytes.fromhex(given[1])


def parse(text: str) -> dict[bytes, tuple[str | None, Entry]]:
    """Each key's digest, with its tenant. A bare key is a tenant without a name."""
    if len(text) > MAX_CHARACTERS:
        raise StokerError(f"it is longer than {MAX_CHARACTERS:,} characters")
    if not _IS_YAML.search(text):
        return _bare_keys(text)
    found: dict[bytes, tuple[str | None, Entry]] = {}
    for name, entry in _tenants(_load(text)).items():
        for key in entry.keys:
            try:
                owner, _ = found.setdefault(digest_of(key.strip()), (name, entry))
            except StokerError as error:
                raise StokerError(f"tenant {name}: {error}") from None
            if owner != name:
                raise StokerError(f"the tenants {owner} and {name} have the same key")
    return found


def _bare_keys(text: str) -> dict[bytes, tuple[str | None, Entry]]:
    found: dict[bytes, tuple[str | None, Entry]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if key := re.sub(r"(^|\s)#.*", "", line.lstrip("\ufeff")).strip():
            try:
                found[digest_of(key)] = None, Entry(keys=[])
            except StokerError as error:
                raise StokerError(f"line {number}: {error}") from None
    if not found:
        raise StokerError("it holds no key; to let nobody in, write `tenants: {}`")
    return found


def _load(text: str) -> Any:
    """Every value is read as text, so that a key such as 0123 stays what it is."""
    try:
        # YAML has no use for tabs, and JSON is often indented with them.
        events = yaml.parse(text.expandtabs(2), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return _built(events)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise StokerError(f"not valid YAML{f' at line {mark.line + 1}' if mark else ''}") from None


def _built(events: Any) -> Any:
    """Unlike a loader, this refuses a name that is given twice, and stops early on deep nesting."""
    stack: list[list[Any]] = [[]]
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            raise StokerError(f"line {line}: aliases are not supported; quote a leading *")
        if isinstance(event, yaml.ScalarEvent):
            # A value that was left empty is a mistake, and must not mean "no limit".
            is_null = not event.style and event.value.lower() in ("~", "null")
            stack[-1].append(None if is_null else event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > _MOST_DEPTH:
                raise StokerError(f"line {line}: it nests too deeply")
            stack.append([])
        elif isinstance(event, yaml.SequenceEndEvent):
            stack[-2].append(stack.pop())
        elif isinstance(event, yaml.MappingEndEvent):
            items = stack.pop()
            names = [str(name) for name in items[::2]]
            if len(set(names)) < len(names):
                raise StokerError(f"the mapping that ends at line {line} has one name twice")
            stack[-1].append(dict(zip(names, items[1::2], strict=True)))
    documents = [document for document in stack[0] if document not in (None, "")]
    if len(documents) > 1:
        raise StokerError("it holds several YAML documents")
    return documents[0] if documents else None


def _tenants(document: Any) -> dict[str, Entry]:
    top = _fields(document, "the top")
    if top.pop("format", str(FORMAT)) != str(FORMAT):
        raise StokerError(f"this release reads only `format: {FORMAT}`")
    if top.keys() != {"tenants"} or not isinstance(top["tenants"], dict):
        raise StokerError("expected `tenants:` with a mapping of names, or one key on each line")
    return {name: _entry(name, given) for name, given in top["tenants"].items()}


def _entry(name: str, given: Any) -> Entry:
    if not _NAME.fullmatch(name):
        raise StokerError("a tenant's name is up to 63 letters, digits and _ . @ -")
    fields = _fields(given, f"tenant {name}")
    for field in ("keys", "models"):
        if isinstance(fields.get(field), str) and fields[field]:
            fields[field] = [fields[field]]
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[-1]
        if first["type"] == "extra_forbidden":
            known = ", ".join(Entry.model_fields)
            raise StokerError(f"tenant {name} has an unknown field; known: {known}") from None
        raise StokerError(f"tenant {name}: {first['loc'][0]}: {first['msg']}") from None


def _fields(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise StokerError(f"{where} must be a mapping")
    fields = {name.lower(): value for name, value in given.items()}
    if len(fields) < len(given):
        raise StokerError(f"{where} has one field twice")
    return fields
