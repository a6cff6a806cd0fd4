"""Request bodies in gzip and zstd."""

import gzip
import json
import os

import pytest

from stoker_router.http.compression import decompressed, zstd
from stoker_router.http.errors import RouterError
from tests.support import chat, inference, text, until

PACKERS = {"gzip": gzip.compress, "zstd": zstd.compress}
each_encoding = pytest.mark.parametrize("name", PACKERS)


def send(served, name, packed):
    return served.post(packed, headers={"content-encoding": name})


def padded(size):
    return json.dumps(chat()).encode().ljust(size)


@each_encoding
async def test_a_packed_request_is_keyed_and_sent_on_as_a_plain_one(bed, name):
    served, *replicas = await bed.fleet(2)
    plain = await served.post(body := chat(text(1, 300)))
    packed = await send(served, name.upper(), PACKERS[name](json.dumps(body).encode()))
    assert (packed.replica, packed.headers["x-stoker-reason"]) == (plain.replica, "cached")
    assert not any("content-encoding" in r.headers for each in replicas for r in inference(each))


@each_encoding
async def test_the_limit_is_on_the_unpacked_size(bed, name):
    served, _ = await bed.fleet(max_payload_size=300_000)
    sizes = 300_000, 300_001, 3_000_000
    replies = [await send(served, name, PACKERS[name](padded(size))) for size in sizes]
    assert [reply.status for reply in replies] == [200, 413, 413]


async def test_an_unpacked_body_counts_against_the_memory_cap(bed):
    served, _ = await bed.fleet(max_in_flight_size=2**20)
    reply = await send(served, "zstd", zstd.compress(padded(600_000)))
    assert "--max-in-flight-size" in reply.json["error"]["message"]
    await until(lambda: served.router.server.memory.used == 0)


@each_encoding
async def test_unpacking_stops_soon_after_the_limit(name):
    sizes = []

    def check_size(size):
        sizes.append(size)
        if size > 200_000:
            raise RouterError(413, "body_too_large", "")

    with pytest.raises(RouterError):
        await decompressed(PACKERS[name](bytes(5_000_000)), name.encode(), check_size)
    assert 200_000 < sizes[-1] <= 400_000


@each_encoding
@pytest.mark.parametrize("size", [0, 2**17 - 1, 2**17, 2**18, 700_001])
async def test_any_size_comes_out_as_it_went_in(name, size):
    for body in (os.urandom(size), bytes(size)):
        assert await decompressed(PACKERS[name](body), name.encode(), int) == body


@each_encoding
async def test_a_broken_body_is_refused_with_the_cause(bed, name):
    (served, _), packed = await bed.fleet(), PACKERS[name](padded(200))
    for body, cause in [(packed[:-3], "cut short"), (packed * 2, "follows"), (b"{} {}", name)]:
        reply = await send(served, name, body)
        assert (reply.status, cause in reply.json["error"]["message"]) == (400, True)
    other = await send(served, "br", packed)
    assert (other.status, other.headers["accept-encoding"]) == (415, "gzip, zstd")
