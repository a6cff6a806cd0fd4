"""Call the registry's routes: through a router's admin port, or straight on its store."""

import asyncio
import json
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Mapping
from http.client import HTTPException
from urllib.parse import quote, urlencode

from stoker.errors import StokerError, first_line
from stoker.registry.records import RegistryError


def call(
    arguments: Namespace, method: str, path: str, query: Mapping[str, str] = {}, body: bytes = b""
) -> bytes:
    if arguments.url or not (arguments.redis_url or arguments.schemas_dir):
        url = (arguments.url or "http://127.0.0.1:29000").rstrip("/")
        return _over_http(
            url, arguments.admin_token, method, f"{quote(path)}?{urlencode(query)}", body
        )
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


def _over_http(url: str, token: str | None, method: str, target: str, body: bytes) -> bytes:
    if not url.startswith(("http://", "https://")):
        raise StokerError("--url has the form http://HOST:PORT")
    request = urllib.request.Request(f"{url}/v1/{target}", body or None, method=method)
    if token:
        request.add_unredirected_header("authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=120) as answer:
            return bytes(answer.read())
    except urllib.error.HTTPError as refusal:
        try:
            with refusal:
                error = json.load(refusal)["error"]
            code, message = error["code"], error["message"]
        except (ValueError, KeyError, TypeError):
            code = None
        if code in (None, "unknown_route", "method_not_allowed"):
            raise StokerError(
                f"{url} answered {refusal.code}; is it a router's admin port?"
            ) from None
        raise RegistryError(refusal.code, code, message, error.get("path")) from None
    except (OSError, HTTPException, ValueError) as error:
        reason = type(error).__name__ if isinstance(error, ValueError) else first_line(error)
        raise StokerError(
            f"cannot reach {url} ({reason}); give --url, --redis-url or --schemas-dir"
        ) from None
