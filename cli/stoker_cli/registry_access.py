"""Call the registry's routes: through a router's admin port, or straight on its store."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, urlencode

from stoker.errors import StokerError
from stoker.registry.records import COLLECTIONS
from stoker_cli.admin_port import call_admin


def call(
    arguments: Namespace, method: str, path: str, query: Mapping[str, str] = {}, body: bytes = b""
) -> bytes:
    if arguments.url or not (arguments.redis_url or arguments.schemas_dir):
        url = (arguments.url or "http://127.0.0.1:29000").rstrip("/")
        target = f"v1/{quote(path, errors='replace')}?{urlencode(query)}"
        advice = "give --url, --redis-url or --schemas-dir"
        return call_admin(url, arguments.admin_token, method, target, advice, body)
    # A mistyped path must not pass for an empty registry, least of all in a backup.
    is_read = arguments.schemas_dir and method == "GET"
    if is_read and (problem := _not_a_registry(Path(arguments.schemas_dir).expanduser())):
        if path not in COLLECTIONS:
            raise StokerError(problem)
        print(f"stoker: {problem}", file=sys.stderr)  # a script may list before its first push
    from stoker.registry.api import answer
    from stoker.registry.service import Registry

    async def directly() -> bytes:
        registry = Registry.open(arguments.redis_url, arguments.schemas_dir)
        try:
            await registry.copy.sync()
            return (await answer(registry, method, path, query, body))[1]
        finally:
            await registry.close()

    return asyncio.run(directly())


def _not_a_registry(folder: Path) -> str | None:
    if not folder.is_dir():
        return f"there is no folder {folder}"
    has_files = any(path.is_file() for path in folder.glob("[!.]*"))
    if has_files and not any((folder / name).is_dir() for name in COLLECTIONS):
        return f"{folder} is not a registry; files go into one by `stoker schema push`"
    return None
