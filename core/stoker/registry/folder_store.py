"""The registry as a folder: `COLLECTION/NAME.json` holds a record. Processes may share it."""

import asyncio
import fcntl
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.registry.records import COLLECTIONS
from stoker.registry.store import Changes, UnavailableError
from stoker.runtime.files import read_text

T = TypeVar("T")
# Two changes this close together can leave a folder with one modification time.
_CLOCK_GRAIN_NS = 2 * 10**9


def default_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "stoker/registry")


class FolderStore:
    """A registry store with one file for each name. Writers take a lock and rename into place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, tuple[int, int, int]] = {}
        self._settled: list[int] | None = None

    async def changes(self, whole: bool) -> Changes:
        return await self._in_thread(self._changes, whole)

    async def swap(self, records: Mapping[str, tuple[bytes, bytes]], restoring: bool) -> bool:
        return await self._in_thread(self._swap, records)

    async def close(self) -> None:
        pass

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except OSError as error:
            raise UnavailableError(f"cannot use {self._folder}: {error.strerror}") from None

    def _changes(self, whole: bool) -> Changes:
        folders = [path for name in COLLECTIONS if (path := self._folder / name).exists()]
        times = [folder.stat().st_mtime_ns for folder in folders]
        if times == self._settled and not whole:
            return Changes({}, False)
        files = {}
        for folder in folders:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.endswith(".json") and not entry.name.startswith("."):
                        name = re.sub(r"\+(.)", lambda match: match[1].upper(), entry.name[:-5])
                        # A stray file's name may not be UTF-8, and it is shown in errors.
                        name = name.encode(errors="replace").decode()
                        facts = entry.stat()
                        files[f"{folder.name}/{name}"] = (
                            facts.st_ino,
                            facts.st_mtime_ns,
                            facts.st_size,
                        )
        whole = whole or not self._files.keys() <= files.keys()
        records = {
            key: self._read(key) for key in files if whole or files[key] != self._files.get(key)
        }
        is_old = time.time_ns() - max(times, default=0) > _CLOCK_GRAIN_NS
        self._files, self._settled = files, times if is_old else None
        return Changes(records, whole)

    def _swap(self, records: Mapping[str, tuple[bytes, bytes]]) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if any(self._read(key) != old for key, (old, _) in records.items()):
                self._settled = None  # an edit in place leaves the folder's time as it was
                return False
            for key, (_, new) in records.items():
                self._path(key).parent.mkdir(exist_ok=True)
                with (draft := self._folder / ".draft").open("wb") as file:
                    file.write(new)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path(key))
            for folder in {self._folder, *(self._path(key).parent for key in records)}:
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        return True

    def _read(self, key: str) -> bytes:
        try:
            return read_text(self._path(key)).encode() or b" "
        except StokerError as error:
            return str(error).encode(errors="replace") if self._path(key).exists() else b""

    def _path(self, key: str) -> Path:
        # `Invoice` is kept as `+invoice`, since some file systems ignore letter case.
        return self._folder / (re.sub("[A-Z]", lambda match: f"+{match[0].lower()}", key) + ".json")
