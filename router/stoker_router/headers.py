"""Which headers pass through the router."""

from collections.abc import Iterable, Sequence

_HOP_BY_HOP = frozenset({
    b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization",
    b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"content-length",
})  # fmt: skip
# The body arrives decompressed and the answer must be readable. Id and rank are the router's.
_NOT_TO_THE_ENGINE = _HOP_BY_HOP | {
    b"host", b"expect", b"content-encoding", b"accept-encoding",
    b"x-data-parallel-rank", b"x-override-rid", b"x-override-routed-dp-rank",
}  # fmt: skip
_WITHOUT_CREDENTIALS = _NOT_TO_THE_ENGINE | {b"authorization", b"x-api-key"}


def for_engine(headers: Iterable[tuple[bytes, bytes]], keep_credentials: bool) -> bytes:
    dropped = _NOT_TO_THE_ENGINE if keep_credentials else _WITHOUT_CREDENTIALS
    kept = _end_to_end([(name.lower(), value) for name, value in headers], dropped)
    return b"".join([b"%b: %b\r\n" % header for header in kept])


def for_client(headers: Sequence[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    kept = _end_to_end(headers, _HOP_BY_HOP)
    return [(name.decode(), value.decode(errors="replace")) for name, value in kept]


def _end_to_end(
    headers: Sequence[tuple[bytes, bytes]], dropped: frozenset[bytes]
) -> list[tuple[bytes, bytes]]:
    for name, value in headers:
        if name == b"connection":
            dropped = dropped.union(value.lower().replace(b" ", b"").split(b","))
    return [header for header in headers if header[0] not in dropped]
