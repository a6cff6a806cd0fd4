"""A client that has finished sending gets its answer. One that has gone frees its replica."""

import asyncio
import json

import pytest

from tests.support import CHAT, chat, inference, until


async def send(port, body, path=CHAT):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
    writer.write(
        f"{head}user-agent: test\r\ncontent-type: application/json\r\n\r\n".encode() + body
    )
    return reader, writer


@pytest.mark.parametrize(
    ("body", "status", "ending"),
    [
        (chat(), b"200 OK", b"}"),
        (chat(stream=True), b"200 OK", b"data: [DONE]\n\n\r\n0\r\n\r\n"),
        (chat(model="other"), b"404 Not Found", b"}"),
    ],
    ids=["whole", "stream", "refusal"],
)
async def test_a_client_that_half_closes_gets_its_answer(bed, body, status, ending):
    served, _ = await bed.fleet()
    reader, writer = await send(served.router.port, body)
    writer.write_eof()
    answer = await reader.read()
    writer.close()
    assert answer.startswith(b"HTTP/1.1 %b\r\n" % status) and answer.endswith(ending)


@pytest.mark.slow
async def test_so_does_one_on_the_admin_port(bed):
    served, _ = await bed.fleet()
    reader, writer = await send(served.router.admin_port, {"type": "integer"}, "/v1/schemas/a")
    writer.write_eof()
    answer = await reader.read()
    writer.close()
    assert answer.startswith(b"HTTP/1.1 201")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_closes_for_good_ends_its_request_at_a_silent_engine(bed, stream):
    served, replica = await bed.fleet(stream_keepalive_secs=0)
    replica.faults.pause_after = int(stream)
    reader, writer = await send(served.router.port, chat(stream=stream, max_tokens=50))
    await until(lambda: inference(replica))
    if stream:
        await reader.readuntil(b"data: ")
    writer.close()
    await until(lambda: not served.in_flight and not served.router.server.clients)
