"""The examples, and other projects' clients, through the router on real SGLang."""

import asyncio
import json
import os
import re
import sys

import anthropic
import openai
import pytest
from pydantic import BaseModel

from scripts.generate import ROOT
from stoker_bench.processes import STOKER, Process
from stoker_bench.routers import Contender, start_routers
from stoker_sim.ports import free_ports
from tests.support import MODEL, Http, chat

pytestmark = pytest.mark.engine
EXAMPLES = ROOT / "examples"
FRANCE = "What is the capital of France?"


@pytest.fixture
async def served(bed, engines):
    served = await bed.router(engines, client_key=("key",), health_check_interval_secs=1)
    served.env = {
        "STOKER_BASE_URL": served.url,
        "STOKER_ADMIN_URL": served.admin.url,
        "STOKER_CLIENT_KEY": "key",
    }
    return served


@pytest.fixture
def run(served):
    async def run(*command):
        cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
        child = await asyncio.create_subprocess_exec(
            *map(str, command),
            env=os.environ | served.env | cpu | {"OPENAI_API_KEY": "key"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        output, errors = await child.communicate()
        assert child.returncode == 0, errors.decode()[-3000:]
        print(output.decode())
        return output.decode()

    return run


def test_every_example_is_run_here():
    source = (ROOT / "tests/engine/test_applications.py").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.stem}' not in source] == []


async def test_the_invoice_is_extracted(run):
    said = await run(sys.executable, EXAMPLES / "invoice.py")
    assert re.fullmatch(r"Invoice\(vendor='Acme.*', quantity=3, currency='\w+'\)\n", said)


async def test_the_agent_looks_and_then_answers(run):
    first, *_, last = (await run(sys.executable, EXAMPLES / "agent.py")).splitlines()
    assert (first, last.partition("(")[0]) == ("stock({'item': 'pens'}) = 42", "answer")


async def test_the_first_ticket_finds_its_examples_cached(run, served, engines):
    await run(sys.executable, EXAMPLES / "classify.py", "--register")
    await run(*STOKER, "warm", "--worker-urls", *engines)
    assert await run(sys.executable, EXAMPLES / "classify.py") == "billing\n"
    assert served.metric("cached_tokens_total") > 0.8 * served.metric("prompt_tokens_total")


async def test_reviews_are_forked_selected_and_joined(run, engine_dir):
    lines = (await run(engine_dir / "bin/python", EXAMPLES / "reviews.py")).splitlines()
    form = r"[1-5] stars; food (good|bad) service (good|bad) price (good|bad)"
    assert [bool(re.fullmatch(form, line)) for line in lines] == [True, True]


async def test_the_second_question_finds_the_documents_cached(run):
    said = await run(sys.executable, EXAMPLES / "retrieval.py")
    first, second = map(int, re.findall(r"\((\d+) tokens cached\)", said))
    assert first < 30 and second > 70


async def test_the_service_answers_with_a_typed_body(bed, served):
    (port,) = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--app-dir",
        EXAMPLES,
        "--port",
        port,
        "service:app",
    ]
    service = bed.enter_context(await asyncio.to_thread(Process, "uvicorn", command, served.env))
    await asyncio.to_thread(service.wait_for, (url := f"http://127.0.0.1:{port}") + "/docs")
    reply = await Http(bed.session, url).post({"text": "The site is down!"}, "/triage")
    assert (reply.status, list(reply.json)) == (200, ["team", "is_urgent"])


async def test_sglangs_own_language_runs_unchanged(run, served, engine_dir):
    script = ROOT / "tests/engine/frontend_programs.py"
    said = json.loads(await run(engine_dir / "bin/python", script, served.url, "key"))
    for (city, continent, year), capital in zip(said["batch"], ("Paris", "Rome"), strict=True):
        assert (capital in city, continent, len(year)) == (True, " Europe", 4)
    assert said["streamed"] == said["batch"][0][0]
    cities, cached = said["fork"]
    assert len(cities) == 3 and min(cached) > 90
    assert said["speculative"] == [" one", " two", 16]  # one call served both
    assert "Paris" in said["chat"]


async def test_sglangs_load_generator_runs_through_it(run, served, engine_dir, tmp_path):
    flags = f"""--backend sglang-oai-chat --base-url {served.url} --model {MODEL} --seed 1
        --tokenizer {engine_dir}/model --dataset-name generated-shared-prefix --gsp-num-groups 2
        --gsp-prompts-per-group 4 --gsp-system-prompt-len 200 --gsp-question-len 10
        --gsp-output-len 4 --max-concurrency 2 --output-file {tmp_path}/result.jsonl"""
    # It imports `datasets` for downloads that this run does not make.
    start = (
        "import runpy, sys, unittest.mock; sys.modules['datasets'] = unittest.mock.Mock("
        "__spec__=unittest.mock.Mock()); "
        "runpy.run_module('sglang.benchmark.serving', {}, '__main__')"
    )
    served.env["HOME"] = str(tmp_path)
    said = await run(engine_dir / "bin/python", "-c", start, *flags.split())
    assert re.search(r"Successful requests: +8 ", said)
    assert served.metric("cached_tokens_total") > 0.5 * served.metric("prompt_tokens_total")


async def test_the_anthropic_sdk_and_the_responses_api(served):
    claude = await asyncio.to_thread(anthropic.AsyncAnthropic, base_url=served.url, api_key="key")
    gpt = await asyncio.to_thread(openai.AsyncOpenAI, base_url=f"{served.url}/v1", api_key="key")
    async with claude, gpt:
        asked = chat(FRANCE, max_tokens=10, extra_body={"temperature": 0})
        whole = await claude.messages.create(**asked)
        async with claude.messages.stream(**asked) as stream:
            assert await stream.get_final_text() == whole.content[0].text
        asked = {"model": MODEL, "input": FRANCE, "max_output_tokens": 10, "temperature": 0}
        events = await gpt.responses.create(**asked, stream=True)
        deltas = [each.delta async for each in events if each.type == "response.output_text.delta"]
        assert "".join(deltas) == (await gpt.responses.create(**asked)).output_text
    assert "Paris" in whole.content[0].text and "Paris" in "".join(deltas)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_langchain(engines):
    from langchain_openai import ChatOpenAI

    class Verdict(BaseModel):
        is_true: bool

    with start_routers(Contender("stoker"), engines) as (router,):
        url = f"{router.url}/v1"
        model = ChatOpenAI(model=MODEL, base_url=url, api_key="-", temperature=0, max_tokens=20)
        assert "Paris" in (whole := model.invoke(FRANCE).content)
        assert "".join(chunk.content for chunk in model.stream(FRANCE)) == whole
        assert isinstance(model.with_structured_output(Verdict).invoke("Is snow white?"), Verdict)
        model.root_client.close()


async def test_the_doctor_finds_only_the_missing_tool_parser(run, served):
    said = await run(*STOKER, "doctor", "--json", "--url", served.admin.url)
    faults = {check["name"] for check in json.loads(said)["checks"] if check["level"] != "ok"}
    assert faults == {"tool_parser"}
