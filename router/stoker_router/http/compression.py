"""Unpack a gzip or zstd request body, within the limits that a plain one has."""

import asyncio
import sys
import zlib
from collections.abc import Callable

from stoker_router.http.errors import RouterError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

#: This much is unpacked on the event loop, in well under a millisecond. The rest uses a thread.
_INLINE_BYTES = 128 * 1024
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


async def decompressed(body: bytes, encoding: bytes, check_size: Callable[[int], None]) -> bytes:
    """`check_size` is told the size so far, which at most doubles in a step, and may raise."""
    name = encoding.strip().lower()
    if name in (b"identity", b""):
        return body
    if name not in (b"gzip", b"x-gzip", b"zstd"):
        problem = "send the request body uncompressed, or with gzip or zstd"
        raise RouterError(415, "compressed_body", problem, b"accept-encoding: gzip, zstd\r\n")
    reader = zstd.ZstdDecompressor() if name == b"zstd" else zlib.decompressobj(_GZIP_FRAMING)
    pieces: list[bytes] = []
    size = 0
    try:
        while not reader.eof:
            step = max(size, _INLINE_BYTES)
            if pieces or len(body) > _INLINE_BYTES:
                piece = await asyncio.to_thread(reader.decompress, body, step)
            else:
                piece = reader.decompress(body, step)
            if len(piece) < step and not reader.eof:
                raise _invalid(name, "it is cut short")
            check_size(size := size + len(piece))
            pieces.append(piece)
            body = b"" if isinstance(reader, zstd.ZstdDecompressor) else reader.unconsumed_tail
    except (zlib.error, zstd.ZstdError) as error:
        raise _invalid(name, str(error)) from None
    if reader.unused_data:
        raise _invalid(name, "more data follows its end")
    return b"".join(pieces)


def _invalid(name: bytes, problem: str) -> RouterError:
    message = f"the request body is not valid {name.decode()}: {problem}"
    return RouterError(400, "invalid_body", message)
