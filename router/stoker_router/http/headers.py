"""Which headers pass through the router, as lines ready to send."""

from collections.abc import Collection

_HOP_BY_HOP = frozenset({
    b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization",
    b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"content-length",
})  # fmt: skip
# The answer must come uncompressed, to be read. The id, the rank and the priority are the
# router's to choose. So is who may read it: SGLang would allow any origin.
_NOT_TO_THE_ENGINE = _HOP_BY_HOP | {
    b"host", b"expect", b"accept-encoding", b"x-body-compressed", b"x-data-parallel-rank",
    b"x-override-rid", b"x-override-priority", b"x-override-routed-dp-rank",
    b"x-override-disagg-prefill-dp-rank", b"x-override-bootstrap-host",
    b"x-override-bootstrap-port", b"x-override-bootstrap-room", b"content-encoding", b"origin",
}  # fmt: skip
_WITHOUT_CREDENTIALS = _NOT_TO_THE_ENGINE | {b"authorization", b"x-api-key"}


def for_engine(headers: dict[bytes, bytes], keep_credentials: bool) -> bytes:
    dropped = _NOT_TO_THE_ENGINE if keep_credentials else _WITHOUT_CREDENTIALS
    return _lines(headers.items(), dropped, headers.get(b"connection"))


def for_client(headers: list[tuple[bytes, bytes]]) -> bytes:
    return _lines(headers, _HOP_BY_HOP, dict(headers).get(b"connection"))


def _lines(
    headers: Collection[tuple[bytes, bytes]], dropped: frozenset[bytes], connection: bytes | None
) -> bytes:
    if connection and connection != b"keep-alive":  # it names more headers that end at this hop
        dropped = dropped.union(connection.lower().replace(b" ", b"").split(b","))
    return b"".join([b"%b: %b\r\n" % header for header in headers if header[0] not in dropped])
