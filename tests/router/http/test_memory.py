"""One cap on the memory of bodies and answers."""

import asyncio
import json
import tracemalloc

import orjson
import pytest

from stoker_router.http.memory import memory_to_parse
from tests.support import CHAT, chat, inference, until

MIB = 2**20
LONG_ANSWER = "x" * 50_000


def padded(size, **fields):
    return chat(padding="x" * int(size), **fields)


async def until_free(served):
    await until(lambda: served.router.server.memory.used == 0)


@pytest.mark.parametrize(
    "value",
    [list(range(1000, 51_000)), [{"a": "bc"}] * 20_000, "1,2," * 50_000, "x" * 200_000 + "😀"],
    ids=["token ids", "objects", "commas in text", "one emoji"],
)
def test_the_estimate_covers_the_parsed_body_and_is_near_it(value):
    body = orjson.dumps({"value": value})
    tracemalloc.start()
    parsed = orjson.loads(body)
    real = tracemalloc.get_traced_memory()[0] + 2 * len(body)
    tracemalloc.stop()
    assert parsed and 0.9 * real < memory_to_parse(body) < 2 * real


@pytest.mark.slow
async def test_large_bodies_past_the_cap_are_refused_and_leave_room_for_small_ones(bed):
    served, replica = await bed.fleet(max_in_flight_size=16 * MIB)
    replica.faults.pause_after, replica.faults.only_on = 0, b"padding"
    posts = [asyncio.create_task(served.post(padded(1.5 * MIB))) for _ in range(10)]
    await until(lambda: sum(post.done() for post in posts) + len(inference(replica)) == 10)
    assert 1 <= (held := len(inference(replica))) <= 2
    assert (await served.post(chat())).status == 200
    replica.resume()
    replies = sorted(await asyncio.gather(*posts), key=lambda reply: reply.status)
    assert [reply.status for reply in replies] == [200] * held + [503] * (10 - held)
    assert replies[-1].headers["retry-after"] == "1"
    await until_free(served)
    assert (await served.post(padded(3.9 * MIB))).status == 200


@pytest.mark.parametrize("ids", [30_000, 300_000])
async def test_token_ids_count_as_the_memory_that_they_take(bed, ids):
    served, _ = await bed.fleet(max_in_flight_size=50 * ids)
    body = {"input_ids": [1000] * ids}
    reply = await served.post(body, "/generate")
    assert reply.status == 413 and "--max-in-flight-size" in reply.json["error"]["message"]
    assert (await served.post(padded(len(json.dumps(body))))).status == 200
    await until_free(served)


async def test_an_upload_or_a_request_that_is_given_up_frees_its_memory(bed):
    served, replica = await bed.fleet()
    _, writer = await asyncio.open_connection("127.0.0.1", served.router.port)
    writer.write(b"POST /generate HTTP/1.1\r\ncontent-length: 50000000\r\n\r\n{")
    assert await until(lambda: served.router.server.memory.used) < 1000
    writer.close()
    await until_free(served)
    replica.faults.hang = True
    post = asyncio.create_task(served.post(padded(1000)))
    await until(lambda: inference(replica))
    post.cancel()
    await until_free(served)


@pytest.mark.parametrize(("cap", "kept"), [(8 * MIB, 4), (2 * MIB, 3)])
async def test_a_stream_keeps_its_body_for_resuming_only_while_memory_is_spare(bed, cap, kept):
    served, replica = await bed.fleet(max_in_flight_size=cap)
    replica.faults.pause_after = 1
    body = padded(size := 300_000, stream=True, max_tokens=50)
    for _ in range(4):
        await bed.enter_async_context(served.open(CHAT, body))
    assert served.router.server.memory.used // size == kept


async def test_an_answer_over_the_limit_is_generated_once(bed, monkeypatch):
    monkeypatch.setattr("stoker_router.http.exchange._MAX_HELD_BYTES", 20_000)
    served, *replicas = await bed.fleet(3)
    for replica in replicas:
        replica.scripted.append(LONG_ANSWER)
    reply = await served.post(chat())
    assert (reply.status, reply.json["error"]["code"]) == (502, "answer_too_large")
    assert reply.headers["x-should-retry"] == "false"
    assert sum(len(inference(replica)) for replica in replicas) == 1
    await until_free(served)


async def test_an_answer_that_finds_no_room_is_not_generated_again_by_the_router(bed):
    served, *replicas = await bed.fleet(3, max_in_flight_size=MIB)
    for replica in replicas:
        replica.scripted.append(LONG_ANSWER)
        replica.faults.pause_after = 0
    post = asyncio.create_task(served.post(chat()))
    await until(lambda: any(map(inference, replicas)))
    served.router.server.memory.used += MIB - 10_000
    for replica in replicas:
        replica.resume()
    assert (await post).json["error"]["code"] == "router_overloaded"
    assert sum(len(inference(replica)) for replica in replicas) == 1
