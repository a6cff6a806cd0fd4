"""The usage in a whole answer."""

import json

import pytest

from stoker.wire.apis import Shape
from stoker.wire.usage import Usage, usage_of_answer

LOGPROBS = [[-0.5, 7, '{"usage":']] * 50_000
META = {"prompt_tokens": 9, "cached_tokens": 4, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("shape", "answer", "expected"),
    [
        (
            Shape.RESPONSES,
            {"usage": {"input_tokens": 9, "output_tokens": 2}, "output": LOGPROBS, "user": "}{{"},
            Usage(9, None, 2),
        ),
        (Shape.GENERATE, [{"meta_info": META | {"logprobs": LOGPROBS}}] * 2, Usage(18, 8, 4)),
        (Shape.CHAT, {"choices": LOGPROBS, "usage": None}, None),
        (Shape.CHAT, "no object", None),
    ],
    ids=["first", "batch", "missing", "malformed"],
)
def test_usage_is_found_wherever_it_stands_in_a_large_answer(shape, answer, expected):
    assert usage_of_answer(shape, json.dumps(answer, separators=",:").encode()) == expected
