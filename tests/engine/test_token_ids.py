"""The router's token ids against real SGLang's, under real models' chat templates."""

import asyncio
import json
import subprocess

import pytest

from scripts.engines import VERSION, real_engines
from stoker.prompts.blocks import unpack
from stoker.runtime.files import read_jsonl
from stoker.wire.apis import Shape
from stoker_bench.processes import STOKER
from tests.support import MODEL

pytestmark = pytest.mark.engine

ALWAYS = ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"]
OTHERS = [
    "GLM-4.6", "Mistral-Small-3.2-24B-Instruct-2506", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen-QwQ-32B", "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1", "google-gemma-2-2b-it",
    "google-gemma-4-31B-it", "ibm-granite-granite-3.3-2B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct", "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407", "moonshotai-Kimi-K2",
]  # fmt: skip
USER = {"role": "user", "content": "What is  2 + 2?"}
TOOL = {"name": "add", "parameters": {"type": "dict", "properties": {"a": {"type": "int"}}}}
REWRITTEN = [
    {"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]},
    {"messages": [USER, {"role": "assistant", "content": "It is"}]},
    {"messages": [USER, {"role": "assistant", "content": "It is"}], "continue_final_message": True},
    {"messages": [USER | {"name": "a"}], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [USER], "reasoning_effort": "low"},
    {"messages": [USER], "tools": [{"type": "function", "function": TOOL}]},
    {"messages": [USER], "tools": [{"type": "function", "function": TOOL}], "tool_choice": "none"},
]


@pytest.fixture(params=ALWAYS + [pytest.param(name, marks=pytest.mark.long) for name in OTHERS])
def template(request, corpus):
    return corpus / "templates" / f"{request.param}.jinja"


@pytest.fixture
def engine(engine_dir, template):
    flags = ["--chat-template", template, "--max-total-tokens", 512, "--skip-server-warmup"]
    with real_engines(engine_dir, [flags]) as running:
        yield next(iter(running))


async def test_token_ids_are_the_engines(bed, corpus, template, engine, tokenizer_dir, tmp_path):
    files = [corpus / "requests" / f"{name}.jsonl.gz" for name in ("tau_airline", "bfcl_live")]
    bodies = await asyncio.to_thread(
        lambda: [row["request"] for file in files for _, row in read_jsonl(file)]
    )
    accepted = []
    for body in bodies + REWRITTEN:
        reply = await bed.direct(engine).post(body, "/v1/tokenize")
        if reply.status == 200:
            accepted.append((body, reply.json["tokens"]))
    print(f"{template.name}: the engine accepts {len(accepted)} of {len(bodies + REWRITTEN)}")
    assert len(accepted) > 100
    command = [
        *STOKER,
        "tokenize",
        "--tokenizer-path",
        tokenizer_dir,
        "--chat-template",
        template,
        "--engine-version",
        VERSION,
        "-",
    ]
    log = "\n".join(json.dumps(body) for body, _ in accepted)
    printed = await asyncio.to_thread(subprocess.check_output, command, input=log, text=True)
    pairs = zip(printed.splitlines(), accepted, strict=True)
    assert [at for at, (line, (_, ids)) in enumerate(pairs) if json.loads(line) != ids] == []


CALL = {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (
            Shape.MESSAGES,
            {
                "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Add."}],
                "tools": [{"name": "add", "input_schema": SCHEMA}],
                "messages": [
                    USER,
                    {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, CALL]},
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "1", "content": "4"}],
                    },
                ],
                "max_tokens": 1,
            },
        ),
        (
            Shape.RESPONSES,
            {
                "instructions": "Be brief.",
                "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}],
                "input": [
                    {"role": "developer", "content": "Add."},
                    {"role": "user", "content": [{"type": "input_text", "text": "2 + 2?"}]},
                    {
                        "type": "function_call",
                        "call_id": "1",
                        "name": "add",
                        "arguments": '{"a":1}',
                    },
                    {"type": "function_call_output", "call_id": "1", "output": "4"},
                ],
                "max_output_tokens": 3,
            },
        ),
    ],
)
async def test_other_routes_are_rendered_as_the_engine_renders_them(
    bed, engines, keyer, shape, body
):
    """These routes do not show their ids, but the cache does: ours must all be found in it."""
    direct = bed.direct(engines[0])
    assert (await direct.post(body | {"model": MODEL}, f"/v1/{shape}")).status == 200
    ids = unpack(keyer.tokens(keyer.prompts(shape, body)[0]))
    reply = await direct.post(
        {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}, "/generate"
    )
    assert reply.json["meta_info"]["cached_tokens"] == len(ids) - 1
