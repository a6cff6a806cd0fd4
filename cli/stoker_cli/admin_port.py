"""Call a router's admin port."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException

from stoker.errors import StokerError, first_line
from stoker.registry.records import RegistryError


def call_admin(
    url: str, token: str | None, method: str, target: str, advice: str, body: bytes = b""
) -> bytes:
    if not url.startswith(("http://", "https://")):
        raise StokerError("--url has the form http://HOST:PORT")
    request = urllib.request.Request(f"{url}/{target}", body or None, method=method)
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
        raise StokerError(f"cannot reach {url} ({reason}); {advice}") from None
