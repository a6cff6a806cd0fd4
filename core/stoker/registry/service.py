"""The registry's operations: register, look up, deprecate, delete, export and import."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from stoker.registry import records
from stoker.registry.copy import Copy
from stoker.registry.folder_store import FolderStore, default_folder
from stoker.registry.records import EMPTY, FORMAT, Record, RegistryError, Version, find, key_of
from stoker.registry.redis_store import RedisStore
from stoker.registry.store import Store
from stoker.runtime.redis import connect
from stoker.schemas.modes import Kind, Mode
from stoker.schemas.text import MAX_BYTES, SchemaError, digest_of, parse, spell
from stoker.screening.screener import Prepared, Screener


class Export(msgspec.Struct):
    format: int
    records: dict[str, msgspec.Raw]


class Registry:
    """Numbered versions of schemas and prefixes, read from memory and written to a store."""

    def __init__(self, store: Store, screener: Screener, max_bytes: int = MAX_BYTES) -> None:
        self.copy = Copy(store)
        self.screener = screener
        self.max_bytes = max_bytes
        self._store = store

    @classmethod
    def open(
        cls,
        redis_url: str | None,
        folder: str | None,
        trial_python: str | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Self:
        """A folder that is named wins over Redis. Nothing is read or made until it is needed."""
        store: Store
        if redis_url and not folder:
            store = RedisStore(connect(redis_url))
        else:
            store = FolderStore(Path(folder).expanduser() if folder else default_folder())
        return cls(store, Screener(trial_python), max_bytes)

    async def close(self) -> None:
        await self.screener.close()
        await self._store.close()

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise RegistryError(413, "schema_too_large", f"the limit is {self.max_bytes} bytes")

    async def get(self, collection: str, name: str, wanted: str) -> Version:
        """Only a name or number that is not known here asks the store."""
        key = key_of(collection, name)
        try:
            return find(self._record(key), name, wanted)
        except RegistryError as error:
            if error.status != 404:
                raise
        await self.copy.refresh()
        return find(self._record(key), name, wanted)

    async def screened(self, kind: Kind, text: str) -> Version:
        """What would be stored, with no number yet. Raises `SchemaError`."""
        prepared = _prefix(text) if kind is Kind.PREFIX else await self.screener.prepare(kind, text)
        grammar = None if prepared.grammar == prepared.text else prepared.grammar
        digest = digest_of(prepared.text)
        return Version(0, kind, digest, prepared.text, grammar, (*prepared.warnings,))

    async def register(
        self, collection: str, name: str, kind: Kind, text: str, mode: Mode | None = None
    ) -> tuple[Version, bool]:
        """The version, and whether it is new. `mode` holds for this name from now on."""
        key = key_of(collection, name)
        new = await self.screened(kind, text)
        is_new = False
        #: The digests that it is known to be compatible with, and None once it has compiled.
        passed: set[tuple[str, Mode] | None] = {None} if kind is Kind.PREFIX else set()

        async def add() -> Mapping[str, Record]:
            nonlocal is_new
            record = self._record(key)
            record = replace(record, compatibility=mode or record.compatibility)
            if is_new := not any((v.kind, v.digest) == (kind, new.digest) for v in record.live):
                if (
                    record.live
                    and (pair := (record.live[-1].digest, record.compatibility)) not in passed
                ):
                    await self.check_follows(name, record.live[-1], new, record.compatibility)
                    passed.add(pair)
                if None not in passed:
                    await self.screener.try_compiling(kind, new.engine_text)
                    passed.add(None)
                record = records.with_version(record, new)
            return {key: record}

        await self._update(add)
        return find(self._record(key), name, new.digest), is_new

    async def deprecate(self, collection: str, name: str, wanted: str) -> None:
        key = key_of(collection, name)
        await self._change(
            key, lambda record: records.deprecated(record, find(record, name, wanted))
        )

    async def delete(self, collection: str, name: str, wanted: str) -> None:
        key = key_of(collection, name)
        await self._change(key, lambda record: records.deleted(record, find(record, name, wanted)))

    def crashes(self, digest: str) -> Record:
        return self._record(_quarantine_key(digest))

    async def note_crashes(self, digest: str, crashes: Iterable[tuple[str, int]]) -> None:
        def noted(record: Record) -> Record:
            for worker, when in crashes:
                record = records.with_crash(record, worker, when)
            return record

        await self._change(_quarantine_key(digest), noted)

    async def release(self, digest: str) -> None:
        def cleared(record: Record) -> Record:
            if not record.crashes:
                raise RegistryError(404, "not_quarantined", f"{digest!a:.80} is not in quarantine")
            return replace(record, crashes=())

        await self._change(_quarantine_key(digest), cleared)

    async def export(self) -> bytes:
        await self.copy.sync()
        kept = {
            key: replace(record, owner=None)
            for key, record in sorted(self.copy.records.items())
            if not key.startswith("quarantine/")
        }
        return msgspec.json.format(msgspec.json.encode({"format": FORMAT, "records": kept})) + b"\n"

    async def import_(self, text: str) -> int:
        """Adds what is missing, or nothing if a version clashes. Returns the number of names."""
        incoming = _exported(text)

        async def add() -> Mapping[str, Record]:
            for key, record in incoming.items():
                for number in records.clashes(self._record(key), record):
                    raise RegistryError(
                        409, "version_clash", f"{key}@{number} is here with other content"
                    )
            return {key: records.merged(self._record(key), new) for key, new in incoming.items()}

        await self._update(add)
        return len(incoming)

    def _record(self, key: str) -> Record:
        return self.copy.records.get(key, EMPTY)

    async def _change(self, key: str, change: Callable[[Record], Record]) -> None:
        async def changed() -> Mapping[str, Record]:
            return {key: change(self._record(key))}

        await self._update(changed)

    async def _update(self, change: Callable[[], Awaitable[Mapping[str, Record]]]) -> None:
        async def sparing_what_is_declared() -> Mapping[str, Record]:
            changed = dict(await change())
            for key, new in list(changed.items()):
                if (old := self._record(key)).owner:
                    if (old.versions, old.compatibility) != (new.versions, new.compatibility):
                        problem = f"{key} is declared by the SchemaRegistry {old.owner}"
                        raise RegistryError(409, "declared", f"{problem}; change it there")
                    del changed[key]
            return changed

        await self.copy.update(sparing_what_is_declared)

    async def check_follows(self, name: str, old: Version, new: Version, mode: Mode) -> None:
        if mode is Mode.NONE or new.kind is Kind.PREFIX:
            return
        found: list[str] | None = ["#", "only JSON Schemas can be compared"]
        if old.kind is new.kind is Kind.JSON:
            found = await self.screener.compare(old.text, new.text, mode)
        if found:
            path, reason = found
            problem = f"not {mode} compatible with {name}@{old.version} at {path}: {reason}"
            raise RegistryError(409, "incompatible", f"{problem}; the mode none allows it", path)


def trimmed(kind: Kind, text: str) -> str:
    """Without what an editor adds. Spaces at the ends of a regex are part of it."""
    text = text.replace("\r\n", "\n")
    return text.strip("\n") if kind is Kind.REGEX else text.strip()


def _quarantine_key(digest: str) -> str:
    return f"quarantine/{digest.removeprefix('sha256:')}"


def _prefix(text: str) -> Prepared:
    prefix = parse(text)
    messages = prefix.get("messages") if isinstance(prefix, dict) else None
    if (
        not messages
        or not isinstance(messages, list)
        or not all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        raise SchemaError("a prefix is an object whose `messages` each have a role")
    if unknown := prefix.keys() - {"messages", "tools", "model", "chat_template_kwargs"}:
        raise SchemaError(f"a prefix has no field {min(unknown)!a:.60}")
    if not isinstance(prefix.get("tools", []), list) or not isinstance(
        prefix.get("model", ""), str
    ):
        raise SchemaError("a prefix's `tools` is a list, and its `model` a string")
    return Prepared(text := spell(prefix), text, [])


def _exported(text: str) -> dict[str, Record]:
    try:
        export = msgspec.json.decode(text, type=Export)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RegistryError(422, "invalid_export", f"not an export: {error}") from None
    if export.format != FORMAT:
        problem = f"the export has format {export.format}, and this release reads {FORMAT}"
        raise RegistryError(422, "invalid_export", problem)
    found = {}
    for key, raw in export.records.items():
        collection, _, name = key.partition("/")
        found[key_of(collection, name)] = record = records.decode(key, bytes(raw))
        for version in record.live:
            try:
                if version.kind is Kind.JSON and version.grammar:
                    json.loads(version.grammar)
                if version.kind is Kind.PREFIX:
                    _prefix(version.text)
                is_whole = digest_of(version.text) == version.digest
            except (ValueError, RecursionError, SchemaError):
                is_whole = False
            if not is_whole:
                raise RegistryError(
                    422, "invalid_export", f"{key}@{version.version} has been altered"
                )
    return found
