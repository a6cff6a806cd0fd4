"""Call the registry's routes: through a router's admin port, or straight on its store."""

import asyncio
from argparse import Namespace
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from stoker_cli.admin_port import call_admin


def call(
    arguments: Namespace, method: str, path: str, query: Mapping[str, str] = {}, body: bytes = b""
) -> bytes:
    if arguments.url or not (arguments.redis_url or arguments.schemas_dir):
        url = (arguments.url or "http://127.0.0.1:29000").rstrip("/")
        target = f"v1/{quote(path)}?{urlencode(query)}"
        advice = "give --url, --redis-url or --schemas-dir"
        return call_admin(url, arguments.admin_token, method, target, advice, body)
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
