"""Who may use the client port."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from stoker_router.errors import RouterError


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


class ClientKeys:
    """Keys are looked up by digest, so the time taken tells nothing about any key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = frozenset(map(_digest, keys))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, headers: Mapping[str, str]) -> None:
        if not self._digests:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if self._digests.isdisjoint(map(_digest, offered)):
            message = "missing or wrong API key"
            raise RouterError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
