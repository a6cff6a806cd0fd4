import json
import random
from itertools import product

import pytest

from stoker.prompts.blocks import unpack
from stoker.wire import transcript as transcripts
from stoker.wire.apis import Shape
from stoker.wire.continuation import plan_rest
from stoker.wire.holdback import HoldBack, Holder
from stoker.wire.splice import splicer_for
from stoker.wire.transcript import Transcript
from tests.agent_streams import CALLS, DONE, TEXT, THOUGHT, agent_stream, data
from tests.support import Reply, chat

AGENT_SHAPES = (Shape.CHAT, Shape.MESSAGES, Shape.RESPONSES)
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather"}}]}
CALL = {"index": 0, "function": {"name": "weather"}}


def sent_in(shape, events, is_incremental=False):
    transcript = Transcript(shape, is_incremental, most_pieces=7)
    for event in events:
        transcript.record(event)
    return transcript.read()


def chunks(*deltas, finish=None):
    return [data({"id": "a", "choices": [{"delta": d, "finish_reason": finish}]}) for d in deltas]


def generated(text, ids, **meta):
    meta = {"id": "a", "finish_reason": None, "prompt_tokens": 9, "completion_tokens": 0} | meta
    return data({"text": text, "output_ids": ids, "meta_info": meta})


def documents(events):
    return Reply(200, {}, b"".join(events)).events


def replayed(shape, first, second):
    splicer = splicer_for(
        plan_rest(shape, {"regex": "."}, sent_in(shape, first), None, True), False
    )
    return splicer, [splicer.splice(event) for event in second]


@pytest.mark.parametrize("shape", AGENT_SHAPES)
def test_a_replay_adds_exactly_what_is_missing_wherever_the_first_stream_broke(shape):
    def content(events):
        return [(part.key, part.text) for part in sent_in(shape, events[:-1]).parts]

    first = agent_stream(shape)
    for cut, size in product(range(len(first) - 2), (1, 7, 100)):
        splicer, rest = replayed(shape, first[:cut], agent_stream(shape, size))
        assert splicer.has_caught_up and not splicer.has_diverged
        assert content(first[:cut] + rest) == content(first)
        if shape is Shape.RESPONSES:
            numbers = [event["sequence_number"] for event in documents(first[:cut] + rest)]
            assert numbers == list(range(len(numbers)))


@pytest.mark.parametrize("shape", AGENT_SHAPES)
@pytest.mark.parametrize(
    "other",
    [
        {"thought": THOUGHT + " More."},
        {"thought": THOUGHT[:-1]},
        {"thought": ""},
        {"text": TEXT.upper()},
        {"calls": [("weather_report", CALLS[0][1]), CALLS[1]]},
        {"calls": [("weather", '{"city": "Zurich"}'), CALLS[1]]},
        {"calls": CALLS[:1]},
    ],
    ids=str,
)
def test_nothing_of_a_replay_that_differs_is_passed_on(shape, other):
    first = agent_stream(shape)
    cut = next(at for at, event in enumerate(first) if b'"time"' in event) + 1
    for size in (3, 100):
        splicer, rest = replayed(shape, first[:cut], agent_stream(shape, size, **other))
        assert (splicer.has_diverged, splicer.has_caught_up, any(rest)) == (True, False, False)


@pytest.mark.parametrize(
    ("fields", "deltas", "is_replay"),
    [
        ({}, [{"content": "a"}], False),
        (TOOLS, [{"content": "a"}], False),
        (TOOLS | {"tool_choice": "required"}, [{"content": "["}], True),
        (TOOLS, [{"role": "assistant"}], True),
        (
            TOOLS,
            [{"content": "a"}, {"tool_calls": [CALL]}],
            True,
        ),
        ({}, [{"reasoning_content": "hm"}, {"content": "a"}], True),
        ({"response_format": {"type": "json_object"}}, [{"content": "{"}], True),
    ],
)
def test_only_plain_text_is_added_to_the_prompt(fields, deltas, is_replay):
    plan = plan_rest(Shape.CHAT, chat(**fields), sent_in(Shape.CHAT, chunks(*deltas)), None, False)
    assert (plan.is_replay, "messages" in plan.edits) == (is_replay, not is_replay)


@pytest.mark.parametrize(
    ("is_replay", "first_is_incremental", "second_is_incremental"),
    list(product([False, True], repeat=3)),
)
def test_generate_keeps_the_first_replicas_form(
    is_replay, first_is_incremental, second_is_incremental
):
    def stream(is_incremental, ends, start=0):
        for before, end in zip([start, *ends], ends, strict=False):
            at = before if is_incremental else start
            yield generated("abcdefg"[at:end], list(range(at, end)), completion_tokens=end - start)

    sent = sent_in(Shape.GENERATE, stream(first_is_incremental, [1, 3]), first_is_incremental)
    body = {"text": "x", "sampling_params": {"regex": ".*" * is_replay}}
    splicer = splicer_for(plan_rest(Shape.GENERATE, body, sent, None, True), second_is_incremental)
    ends, start = ([2, 4, 5, 7], 0) if is_replay else ([4, 5, 7], 3)
    rest = map(splicer.splice, stream(second_is_incremental, ends, start))
    assert documents(rest) == documents(stream(first_is_incremental, [1, 3, 4, 5, 7]))[2:]


@pytest.mark.parametrize("other", [("aXc", [1, 2, 3]), ("abc", [1, 9, 3])])
def test_a_replay_of_generate_must_repeat_both_text_and_ids(other):
    splicer, rest = replayed(Shape.GENERATE, [generated("ab", [1, 2])], [generated(*other), DONE])
    assert splicer.has_diverged and not any(rest)


def test_a_transcript_keeps_text_that_looks_like_events():
    sent = sent_in(Shape.CHAT, [*chunks({"content": "a\n\ndata: "}), b": data: ping\n\n"] * 100)
    assert sent.text == "a\n\ndata: " * 100


def test_a_transcript_past_its_limit_is_forgotten(monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_BYTES", 5000)
    events = chunks(*({"content": random.Random(n).randbytes(50).hex()} for n in range(200)))
    assert sent_in(Shape.CHAT, events[:20]) and sent_in(Shape.CHAT, events) is None


@pytest.mark.parametrize("finish", [None, "stop"])
def test_when_only_the_end_is_missing_the_router_writes_it(keyer, finish):
    sent = sent_in(Shape.CHAT, chunks({"content": " the cache is"}, finish=finish))
    plan = plan_rest(Shape.CHAT, chat(max_tokens=3), sent, keyer.encoder, wants_usage=True)
    *last, usage = documents([plan.ending(10)])
    assert plan.edits is None
    assert [chunk["choices"][0]["finish_reason"] for chunk in last] == ["length"] * (not finish)
    assert usage["usage"] == {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}


@pytest.mark.parametrize(
    ("is_incremental", "events"),
    [(False, [("a", [1]), ("ab", [1, 2]), ("ab", [1, 2, 3])]), (True, [("a", [1]), ("b", [2])])],
)
def test_generate_goes_on_from_the_ids_that_its_text_has_caught_up_with(is_incremental, events):
    sent = sent_in(Shape.GENERATE, [generated(*event) for event in events], is_incremental)
    body = {"input_ids": [9], "sampling_params": {"min_new_tokens": 5}}
    limits = {"min_new_tokens": 3, "max_new_tokens": 126}
    edits = plan_rest(Shape.GENERATE, body, sent, None, True).edits
    assert edits == {"input_ids": [9, 1, 2], "sampling_params": limits}


def test_half_a_character_at_the_end_of_the_ids_is_asked_for_again(keyer):
    ids = unpack(keyer.encoder.encode(" Hi 😀"))[:-1]
    sent = sent_in(Shape.GENERATE, [generated(" Hi ", ids)])
    plan = plan_rest(Shape.GENERATE, {"input_ids": [9]}, sent, keyer.encoder, True)
    assert keyer.encoder.decode(plan.edits["input_ids"][1:]) == " Hi "


@pytest.mark.parametrize("shape", AGENT_SHAPES)
def test_holding_begins_at_the_first_tool_call_and_not_at_text_that_looks_like_one(shape):
    lookalike = json.dumps({"tool_calls": [{"type": "tool_use"}, {"type": "function_call"}]})
    events = agent_stream(shape, size=100, text=lookalike)
    first_call = next(at for at, event in enumerate(events) if b"weather" in event)
    for pieces in (events, [b"".join(events)]):
        holder = Holder(HoldBack.TOOL_CALLS.start_for(shape, TOOLS), lambda size: True)
        assert b"".join(map(holder.feed, pieces)) == b"".join(events[:first_call])
        assert holder.release() == b"".join(events[first_call:])


def test_what_is_too_large_to_hold_is_sent_as_it_comes():
    events = agent_stream(Shape.MESSAGES)
    room = len(b"".join(events[:3]))
    holder = Holder(HoldBack.ALL.start_for(Shape.MESSAGES, {}), lambda size: size <= room)
    assert list(map(holder.feed, events)) == [b"", b"", b"", b"".join(events[:4]), *events[4:]]


def test_plain_text_is_never_held_where_it_can_be_continued():
    assert HoldBack.ALL.start_for(Shape.COMPLETION, {"prompt": "a"}) is None
    events = agent_stream(Shape.CHAT, thought="", calls=[])
    holder = Holder(HoldBack.ALL.start_for(Shape.CHAT, chat()), lambda size: True)
    assert list(map(holder.feed, events)) == events
