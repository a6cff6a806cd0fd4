import asyncio
import json

import pytest

from stoker.prompts.blocks import unpack
from stoker.wire.apis import Shape
from stoker.wire.continuation import continuation
from stoker.wire.transcript import Transcript
from stoker_sim.scheduler import Hardware
from tests.support import CHAT, Reply, chat, home_of, inference, request_for, text, until

COMPLETIONS, GENERATE = "/v1/completions", "/generate"
USAGE = {"stream_options": {"include_usage": True}}
ASKED = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "Well,"}]


def told(reply):
    """All that a client could notice, apart from how the text was cut into events."""
    events = reply.events
    assert reply.body.count(b"[DONE]") == 1 and reply.body.endswith(b"data: [DONE]\n\n")
    assert len({(e.get("id") or e["meta_info"]["id"], e.get("created")) for e in events}) == 1
    if meta := events[-1].get("meta_info"):
        assert all(events[-1]["text"].startswith(event["text"]) for event in events)
        counts = meta["prompt_tokens"], meta["completion_tokens"]
        return events[-1]["text"], events[-1]["output_ids"], meta["finish_reason"], counts
    choices = [choice for event in events for choice in event["choices"]]
    return (
        "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices),
        [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        sum("role" in choice.get("delta", ()) for choice in choices),
        [(u["prompt_tokens"], u["completion_tokens"]) for e in events if (u := e.get("usage"))],
    )


@pytest.fixture
async def pair(bed):
    """Slow enough that an answer comes in many events."""
    replicas = await bed.replicas(2, hardware=Hardware(step_base=0.001, page_size=1))
    return await bed.router(replicas), replicas


async def killed_midway(served, replicas, body, path=CHAT):
    for replica in replicas:
        replica.faults.pause_after = 3
    async with served.open(path, body) as response:
        dying, other = sorted(replicas, key=lambda r: r.url != response.headers["x-stoker-replica"])
        other.faults.pause_after = None
        first = await response.content.readany()
        await dying.stop()
        return Reply(response.status, response.headers, first + await response.read())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {}),
        (CHAT, USAGE),
        (CHAT, USAGE | {"messages": ASKED}),
        (CHAT, USAGE | {"messages": ASKED, "continue_final_message": True}),
        (CHAT, {"max_tokens": None, "max_completion_tokens": 30, "tool_choice": "none"}),
        (COMPLETIONS, USAGE),
        (COMPLETIONS, USAGE | {"prompt": [5, 6, 7]}),
        (GENERATE, {}),
        (GENERATE, {"text": None, "input_ids": [5, 6, 7]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
async def test_a_stream_whose_replica_dies_arrives_as_if_it_had_not(pair, path, fields):
    served, replicas = pair
    body = request_for(path, tokens=50, stream=True) | fields
    undisturbed = await served.post(body, path)
    assert told(await killed_midway(served, replicas, body, path)) == told(undisturbed)
    assert (served.metric("resumed_streams_total"), served.in_flight) == (1, 0)
    assert served.metric("tenant_requests_total", outcome="ok") == 2


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"regex": ".*"}),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        (CHAT, {"n": 2}),
        (CHAT, {"logprobs": True}),
        (COMPLETIONS, {"logprobs": 0}),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"prompt": ["a", "b"]}),
        (GENERATE, {"return_logprob": True}),
        (GENERATE, {"sampling_params": {"max_new_tokens": 50, "ebnf": "root ::= .*"}}),
        ("/v1/messages", {}),
        ("/v1/responses", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
async def test_a_stream_that_cannot_be_continued_ends_with_an_error_event(pair, path, fields):
    served, replicas = pair
    body = request_for(path, tokens=50, stream=True) | fields
    reply = await killed_midway(served, replicas, body, path)
    assert "the replica closed" in reply.events[-1]["error"]["message"]
    assert sum(len(inference(replica)) for replica in replicas) == 1


async def test_a_stream_is_continued_twice_and_then_given_up(pair):
    served, replicas = pair
    body = chat(stream=True, max_tokens=500, **USAGE)
    whole, *_ = told(await served.post(body))
    for replica in replicas:
        replica.faults.cut_after = 3
    reply = await served.post(body)
    *chunks, last = reply.events
    assert whole.startswith("".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks))
    assert (last["error"]["code"], served.metric("resumed_streams_total")) == ("replica_failed", 2)
    assert served.in_flight == 0


async def test_a_reset_connection_is_tried_again_even_with_one_replica(bed):
    served, replica = await bed.fleet()
    replica.faults.hang = True
    request = asyncio.create_task(served.post(chat()))
    for tries in (1, 2):
        await until(lambda tries=tries: len(inference(replica)) == tries)
        replica.faults.hang = tries < 2
        replica.reset_connections()
    assert (await request).status == 200


async def test_a_typed_call_starts_again(pair):
    served, replicas = pair
    typed = {"prompt": text(1), "response_schema": {"type": "string"}}
    dying, other = await home_of(served, replicas, chat(text(1)))
    dying.faults.pause_after = 0
    other.scripted.append('"whole"')
    request = asyncio.create_task(served.post(typed, "/v1/structured"))
    await until(lambda: dying.generations)
    await dying.stop()
    assert (await request).json["data"] == "whole"


def said_in(*deltas, finish=None):
    transcript = Transcript(Shape.CHAT, is_incremental=False)
    for delta in deltas:
        chunk = {"id": "a", "choices": [{"delta": delta, "finish_reason": finish}]}
        transcript.record(b"data: %b\n\n" % json.dumps(chunk).encode())
    return transcript.said()


@pytest.mark.parametrize("field", [{"reasoning_content": "hm"}, {"tool_calls": [{}]}])
def test_reasoning_and_tool_calls_are_not_plain_text(field):
    assert said_in(field, *[{"content": "a\n\ndata: "}] * 100) is None
    assert said_in(*[{"content": "a\n\ndata: "}] * 100).text == "a\n\ndata: " * 100


@pytest.mark.parametrize("finish", [None, "stop"])
def test_when_only_the_end_is_missing_the_router_writes_it(keyer, finish):
    said = said_in({"content": " the cache is"}, finish=finish)
    rest = continuation(Shape.CHAT, chat(max_tokens=3), said, keyer.encoder, False)
    *chunks, usage = Reply(200, {}, rest.ending(10)).events
    assert rest.edits is None
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == ["length"] * (not finish)
    assert usage["usage"] == {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}


@pytest.mark.parametrize(
    ("is_incremental", "events"),
    [(False, [("a", [1]), ("ab", [1, 2]), ("ab", [1, 2, 3])]), (True, [("a", [1]), ("b", [2])])],
)
def test_generate_goes_on_from_the_ids_that_its_text_has_caught_up_with(is_incremental, events):
    transcript = Transcript(Shape.GENERATE, is_incremental)
    for said, ids in events:
        event = {"text": said, "output_ids": ids, "meta_info": {}}
        transcript.record(b"data: %b\n\n" % json.dumps(event).encode())
    body = {"input_ids": [9], "sampling_params": {"min_new_tokens": 5}}
    rest = continuation(Shape.GENERATE, body, transcript.said(), None, not is_incremental)
    limits = {"min_new_tokens": 3, "max_new_tokens": 126}
    assert rest.edits == {"input_ids": [9, 1, 2], "sampling_params": limits}


def test_half_a_character_at_the_end_of_the_ids_is_asked_for_again(keyer):
    ids = unpack(keyer.encoder.encode(" Hi 😀"))[:-1]
    transcript = Transcript(Shape.GENERATE, is_incremental=False)
    event = {"text": " Hi ", "output_ids": ids, "meta_info": {}}
    transcript.record(b"data: %b\n\n" % json.dumps(event).encode())
    rest = continuation(Shape.GENERATE, {"input_ids": [9]}, transcript.said(), keyer.encoder, True)
    assert keyer.encoder.decode(rest.edits["input_ids"][1:]) == " Hi "
