"""Who may use the client port."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from stoker_router.errors import RouterError


class ClientKeys:
    """Keys are looked up by digest, so the time taken tells nothing about any key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = frozenset(sha256(key.encode()).digest() for key in keys)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._digests:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if self._digests.isdisjoint(sha256(key.strip()).digest() for key in offered):
            challenge = b"www-authenticate: Bearer\r\n"
            raise RouterError(401, "invalid_api_key", "missing or wrong API key", challenge)
