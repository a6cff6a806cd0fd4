"""What a worker can do belongs to that worker, and can change while it runs."""

import asyncio
import json

import pytest

from stoker.wire.apis import Shape
from stoker_bench.model import CHAT_TEMPLATE
from tests.support import CHAT, MODEL, chat, inference, text, until


async def listed(served):
    return [card["id"] for card in (await served.get("/v1/models")).json["data"]]


async def test_an_adapter_is_served_where_it_is_loaded(bed):
    sql, legal, plain = replicas = await bed.replicas(3)
    sql.adapters, legal.adapters = {"sql"}, {"legal"}
    served = await bed.router(replicas)
    for name, replica in ((f"{MODEL}:sql", sql), ("legal", legal)):
        replies = [await served.post(chat(text(n), model=name)) for n in range(8)]
        assert {(reply.status, reply.replica) for reply in replies} == {(200, replica.url)}
        assert await listed(served) == [MODEL, "legal", "sql"]
    assert (await served.get(f"/v1/models/{MODEL}:sql")).json["id"] == "sql"
    assert (await served.get(f"/v1/models/{MODEL}:nope")).status == 404

    async def sees_the_change():
        return await listed(served) == [MODEL, "new", "sql"]

    legal.adapters, plain.adapters = set(), {"new"}
    await until(sees_the_change)
    assert (await served.post(chat(model="new"))).replica == plain.url


@pytest.fixture
async def small_and_large(bed):
    (small,), (large,) = [await bed.replicas(context_tokens=size) for size in (2048, 32_768)]
    return await bed.router([small, large]), small, large


@pytest.mark.parametrize(("words", "answer"), [(4000, 3), (1000, 2000)])
async def test_a_request_goes_to_a_replica_whose_context_it_fits(small_and_large, words, answer):
    served, small, _ = small_and_large
    for number in range(8):
        assert (await served.post(chat(text(number, words), max_tokens=answer))).status == 200
    assert not inference(small)
    assert (await served.get(f"/v1/models/{MODEL}")).json["max_model_len"] == 32_768


async def test_a_batch_needs_room_only_for_its_longest_prompt(small_and_large):
    served, small, _ = small_and_large
    for number in range(12):
        prompts = [text(f"{number}{each}", 1000) for each in "abc"]
        body = {"model": MODEL, "prompt": prompts, "max_tokens": 1}
        assert (await served.post(body, "/v1/completions")).status == 200
    assert inference(small)


async def test_a_prompt_that_fits_nowhere_gets_one_clear_refusal(small_and_large):
    served, small, large = small_and_large
    reply = await served.post(chat(text(1, 40_000)))
    assert reply.status == 400 and "context length" in reply.json["message"]
    assert (len(inference(small)), len(inference(large))) == (0, 1)


async def test_a_prompt_that_is_longer_than_the_router_counted_moves_to_a_larger_context(
    small_and_large,
):
    served, small, large = small_and_large
    small.faults.error = 400
    small.faults.message = "The input (3000 tokens) is longer than the model's context length."
    assert {(await served.post(chat(text(n)))).replica for n in range(12)} == {large.url}
    assert inference(small)


async def test_each_replica_is_keyed_with_its_own_template(bed, model_files, tmp_path):
    template = tmp_path / "other.jinja"
    await asyncio.to_thread(
        template.write_text, "Mind the rules. " + await asyncio.to_thread(CHAT_TEMPLATE.read_text)
    )
    keyer = await asyncio.to_thread(model_files.keyer, template)
    usual = await bed.replicas(2)
    (odd,) = await bed.replicas(keyer=keyer, chat_template=str(template))
    served = await bed.router([*usual, odd])
    first = [await served.post(chat(text(n, 300))) for n in range(24)]
    again = [await served.post(chat(text(n, 300))) for n in range(24)]
    assert [reply.replica for reply in again] == [reply.replica for reply in first]
    for replica, own_keyer in ((usual[0], bed.keyer), (odd, keyer)):
        body = json.loads(inference(replica)[-1].body)
        key, bit = own_keyer.key(Shape.CHAT, body, MODEL), served.pool.replicas[replica.url].bit
        assert served.pool.index.match(key, bit)[0][0] > 256
    checks = (await served.admin.get("/doctor.json")).json["checks"]
    assert [check for check in checks if check["level"] == "error"] == []


async def test_priorities_and_usage_follow_each_workers_own_flags(bed):
    (plain,) = await bed.replicas()
    flags = {"enable_priority_scheduling": True, "stream_response_default_include_usage": True}
    (flagged,) = await bed.replicas(server_info=flags)
    served = await bed.router([plain, flagged])
    for number in range(12):
        await served.post(chat(text(number), stream=True), CHAT)
    for replica, added in ((plain, {"stream_options"}), (flagged, {"priority"})):
        bodies = [json.loads(each.body) for each in inference(replica)]
        assert bodies and all(b.keys() & {"stream_options", "priority"} == added for b in bodies)
