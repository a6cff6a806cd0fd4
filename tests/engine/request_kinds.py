"""A request for every kind of content, item and tool, on every route.

Some are written out, as clients send them. The rest are made from the type definitions in the
OpenAI and Anthropic SDKs, so a new SDK brings its new kinds with it.
"""

import base64
import collections.abc
import types
import zlib
from typing import Literal, Union, get_args, get_origin

from anthropic import types as anthropic
from anthropic.types import beta
from openai.types import chat as openai
from openai.types import responses
from typing_extensions import get_type_hints, is_typeddict

USER = {"role": "user", "content": "What is  2 + 2?"}
ANSWER = {"role": "assistant", "content": "It is"}
SYSTEM = {"role": "system", "content": " Be brief. "}
URL = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": "integer"}}}
ALIASED = {"type": "dict", "properties": {"a": {"type": "int"}}}
EMBEDDED = {
    "type": "object",
    "properties": {"a": {"$defs": {"X": {"type": "string"}, "Y": {}}, "$ref": "#/$defs/X"}},
}


def texts(*words, kind="text"):
    return [{"type": kind, "text": word} for word in words]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(*parts):
    return {"role": "assistant", "content": list(parts)}


def chats():
    def tool(**function):
        return {"type": "function", "function": {"name": "add"} | function}

    call = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "call12345", "content": "4"}
    image = {"type": "image_url", "image_url": {"url": URL}}
    for messages in (
        [USER],
        [SYSTEM, user(*texts("a", "b")), ANSWER, SYSTEM, USER | {"name": "a"}],
        [{"role": "Developer", "content": texts("Add.")}, USER],
        [USER, ANSWER],
        [USER, ANSWER | {"reasoning_content": "Hm."}],
        [USER, ANSWER | {"reasoning_content": "Hm.", "name": "a", "phase": "commentary"}, USER],
        [USER, ANSWER | {"reasoning": "Hm."}, USER],
        [USER, calling | {"reasoning": "Hm."}, result],
        [USER, assistant({"type": "thinking", "thinking": "Hm."}, *texts("4")), USER],
        [USER, assistant(*texts("Hm.", kind="reasoning"), *texts("4")), USER],
        [USER, calling, result | {"content": texts("a", "b")}],
        [USER, calling, result | {"content": [*texts("a"), image]}],
        [USER, calling, result | {"content": [{"type": "tool_reference", "name": "add"}]}],
        [SYSTEM | {"tools": [tool(parameters=SCHEMA)]}, USER],
        [user(image, *texts("And this?"), image), ANSWER, USER],
        [user({"type": "image_url", "image_url": URL})],
        [user({"type": "video_url", "video_url": {"url": URL}})],
        [user({"type": "audio_url", "audio_url": {"url": URL}})],
    ):
        yield {"messages": messages}
    yield {"messages": [USER, ANSWER], "continue_final_message": True}
    for options in (
        {"tools": [tool()]},
        {"tools": [tool(parameters=SCHEMA, description="Adds.", strict=True)]},
        {"tools": [tool(parameters=ALIASED)]},
        {"tools": [tool(parameters=EMBEDDED)]},
        {"tools": [tool(parameters=SCHEMA) | {"defer_loading": True}]},
        {"tools": [tool(defer_loading=False, unknown=1)]},
        {"tools": [tool()], "tool_choice": "none"},
        {"tools": [tool()], "tool_choice": "required"},
        {"tools": [tool(), tool(name="other")], "tool_choice": tool()},
        {"reasoning_effort": "low"},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "high"}},
        {"reasoning": {"enabled": True}},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "enabled", "effort": "low"}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"response_format": {"type": "json_object"}, "user": "a", "prompt_cache_key": "a"},
        {"cache_salt": "a", "extra_key": "b"},
        {"input_ids": [5, 6, 7]},
    ):
        yield {"messages": [USER]} | options
    for part in examples(openai.ChatCompletionContentPartParam):
        yield {"messages": [user(part)]}
    for message in examples(openai.ChatCompletionMessageParam):
        yield {"messages": [USER, message, USER]}
    for definition in examples(openai.ChatCompletionToolUnionParam):
        yield {"messages": [USER], "tools": [definition]}


def messages():
    tool = {"name": "add", "input_schema": SCHEMA}
    call = {"type": "tool_use", "id": "call12345", "name": "add", "input": {"a": 1}}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    reference = {"type": "tool_reference", "tool_name": "add"}

    def result(content):
        return {"type": "tool_result", "tool_use_id": "call12345", "content": content}

    for turns in (
        [USER, ANSWER],
        [user(*texts("a", "b")), assistant(*texts("c", "d")), user(), assistant(), USER],
        [SYSTEM, USER, SYSTEM, ANSWER, SYSTEM | {"content": texts("a", " b")}, USER],
        [USER, ANSWER, SYSTEM, SYSTEM, user(*texts("a", "b")), SYSTEM, SYSTEM],
        [USER, SYSTEM | {"clear_at": "next_user_message"}, ANSWER, USER],
        [USER, assistant(thinking, thinking, *texts("4")), USER],
        [USER, assistant(thinking, call), user(result("4"))],
        [USER, assistant(*texts("Wait."), call), user(*texts("a"), result("4"), *texts("b"))],
        [USER, assistant(call), user(result(texts("a", "", "b"))), SYSTEM],
        [USER, assistant(call), user(result([*texts("a"), image]))],
        [USER, assistant(call), user(result([*texts("a"), reference]))],
        [USER, assistant(call, result(texts("a", "b"))), USER],
        [user(image, *texts("And this?"))],
    ):
        yield {"messages": turns}
    for options in (
        {"system": "Be brief."},
        {"system": " "},
        {"system": texts("a", " ", "", "b")},
        {"tools": [tool]},
        {"tools": [tool | {"description": "Adds.", "strict": True, "defer_loading": True}]},
        {"tools": [tool | {"input_schema": {"properties": ALIASED["properties"]}}]},
        {"tools": [tool | {"input_schema": EMBEDDED}]},
        {"tools": [tool], "tool_choice": {"type": "none"}},
        {"tools": [tool], "tool_choice": {"type": "any"}},
        {"tools": [tool, tool | {"name": "b"}], "tool_choice": {"type": "tool", "name": "b"}},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"output_config": {"effort": "xhigh"}},
        {"cache_salt": "a", "extra_key": "b"},
    ):
        yield {"messages": [USER]} | options
    for block in examples(anthropic.ContentBlockParam | beta.BetaContentBlockParam):
        yield {"messages": [user(*texts("a"), block)]}
        yield {"messages": [USER, assistant(block), USER]}
        yield {"messages": [USER, assistant(call), user(result([block]))]}
    for definition in examples(anthropic.ToolUnionParam | beta.BetaToolUnionParam):
        yield {"messages": [USER], "tools": [definition]}


def responses_():
    tool = {"type": "function", "name": "add", "parameters": SCHEMA}
    call = {"type": "function_call", "call_id": "call12345", "name": "add", "arguments": '{"a":1}'}
    output = {"type": "function_call_output", "call_id": "call12345", "output": "4"}
    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    thought = {"type": "reasoning", "id": "1", "summary": texts("Hm.", kind="summary_text")}
    packed = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(b"Hm.")).decode()
    custom = {"type": "custom_tool_call", "call_id": "call12345", "name": "run", "input": "ls é"}
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+"}
    said = texts("a", "b", kind="input_text")
    for items in (
        "What is 2 + 2?",
        [{"role": "developer", "content": "Add."}, user(*said), SYSTEM, USER],
        [{"role": "developer", "content": said}, USER],
        [USER, ANSWER, assistant(*texts("4", kind="output_text")), call, call, output, output],
        [USER, call | {"arguments": '{"a":', "status": "incomplete"}, output, USER],
        [USER, call | {"arguments": '{"a":'}, output, USER],
        [USER, call | {"arguments": ""}, output | {"output": said}],
        [USER, call, output | {"output": [*said, image]}],
        [USER, custom, output | {"type": "custom_tool_call_output"}],
        [USER, thought, call, output],
        [USER, thought | {"summary": [], "content": texts("Hm.", kind="reasoning_text")}, ANSWER],
        [USER, thought | {"summary": [], "encrypted_content": packed}, call, output],
        [USER, thought | {"summary": [], "encrypted_content": "another's"}, ANSWER, USER],
        [USER, thought, ANSWER | {"phase": "commentary"}, call, output],
        [USER, ANSWER | {"phase": "commentary"}, ANSWER | {"phase": "final_answer"}, USER],
        [user(image, *said)],
    ):
        yield {"input": items}
    for options in (
        {"instructions": "Be brief."},
        {"tools": [tool, tool | {"name": "b", "description": "B.", "strict": True}]},
        {"tools": [tool | {"parameters": ALIASED, "defer_loading": True}]},
        {"tools": [tool | {"parameters": EMBEDDED}]},
        {"tools": [{"type": "custom", "name": "run", "description": "Runs.", "format": grammar}]},
        {"tools": [tool], "tool_choice": "none"},
        {"tools": [tool, tool | {"name": "b"}], "tool_choice": {"type": "function", "name": "b"}},
        {"reasoning": {"effort": "low"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"summary": "auto"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"cache_salt": "a", "extra_key": "b"},
    ):
        yield {"input": [USER]} | options
    for part in examples(responses.ResponseInputContentParam):
        yield {"input": [user(part)]}
        yield {"input": [USER, call, output | {"output": [part]}]}
    for item in examples(responses.ResponseInputItemParam):
        yield {"input": [USER, item, USER]}
    for definition in examples(responses.ToolParam):
        yield {"input": [USER], "tools": [definition]}


def raw_prompts():
    for prompt in ("What is  2 + 2?", [5, 6, 7]):
        yield "completion", {"prompt": prompt, "cache_salt": "a", "extra_key": "b"}
        yield "embedding", {"input": prompt, "cache_salt": "a"}


def every_request():
    requests = [
        *(("chat", body) for body in chats()),
        *(("messages", body | {"max_tokens": 1}) for body in messages()),
        *(("responses", body) for body in responses_()),
        *raw_prompts(),
    ]
    distinct = {repr(request): request for request in requests}
    return [(route, body | {"model": "default"}) for route, body in distinct.values()]


def examples(union):
    """Of each member, one value with only its required fields, and one with all of them."""
    for member in get_args(union):
        if is_typeddict(member):
            yield from (example(member, everything) for everything in (False, True))


def example(kind, everything, name="", depth=0):
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        with_marks = get_type_hints(kind, include_extras=True)
        return {
            field: example(hint, everything, field, depth + 1)
            for field, hint in get_type_hints(kind).items()
            if ".Required[" in repr(with_marks[field])[:40] or (everything and depth < 2)
        }
    if origin is Literal:
        return arguments[0]
    if origin in (Union, types.UnionType):
        return example(arguments[0], everything, name, depth)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [example(arguments[0], everything, name, depth)]
    if kind is str:
        return '{"a": 1}' if name == "arguments" else f"some_{name}"
    return {bool: True, int: 1, float: 1.0}.get(kind, {} if origin in (dict, None) else [])
