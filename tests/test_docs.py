"""The manual's commands, code and links."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest

from scripts.generate import ROOT, find_tool
from stoker_cli.main import build_parser
from stoker_cli.sglang_flags import translate
from stoker_router.fleet import models_file
from stoker_router.tenancy.keys_file import parse
from tests.conftest import unavailable
from tests.support import chat, text

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = rf"^```{language}\n(.*?)^```"
    return [b for page in pages for b in re.findall(pattern, page.read_text(), re.M | re.S)]


def commands(*starts, pages=PAGES):
    lines = "".join(blocks("sh", pages)).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith(starts)]


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                names = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in names, (page, anchor)


def test_every_command_flag_and_make_target_exists():
    parser, makefile = build_parser(), (ROOT / "Makefile").read_text()
    for line in commands("stoker "):
        parser.parse_args(translate(shlex.split(line, comments=True)[1:]).words)
    everything = "".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?:^|`)make ([\w-]+)", everything, re.M))
    assert len(targets) > 5 and [name for name in targets if f"\n{name}:" not in makefile] == []


def test_the_keys_file_is_one():
    (block,) = blocks("yaml", [ROOT / "docs/tenants.md"])
    assert {name for name, _ in parse(block).values()} == {"search", "batch"}


def test_the_models_file_is_one():
    block, *_ = blocks("yaml", [ROOT / "docs/models.md"])
    assert models_file.parse(block).catalog.by_glob("claude-opus") == "Qwen/Qwen3-8B"


@pytest.mark.process
def test_the_helm_commands_render():
    helm = find_tool("helm") or unavailable("helm is not on PATH")
    lines = commands("helm install")
    assert lines
    for line in lines:
        words = [helm, "template", "--kube-version=1.34.0", *shlex.split(line)[2:]]
        assert "Qwen/Qwen3-8B" in subprocess.check_output(words, cwd=ROOT, text=True)


@pytest.mark.process
@pytest.mark.timeout(400)
async def test_the_commands_and_the_code_run_against_a_deployment(bed, tmp_path, tokenizer_dir):
    """Left out: what needs Docker, a cluster or Grafana, servers, and the benchmarks."""
    replicas = await bed.replicas(2, server_info={"tool_call_parser": "qwen25"})
    served = await bed.router(replicas)
    invoice = {"vendor": "Acme", "total": 6}
    files = {
        "invoice.json": {"type": "object"},
        "keys.yaml": {"tenants": {"search": {"keys": ["sk-search-7f3a"]}}},
        "clerk.json": {"messages": [{"role": "system", "content": text(1)}]},
        **{name: chat(text(name)) for name in ("a.json", "b.json", "requests.jsonl")},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    places = {
        "http://10.0.0.1:30000": replicas[0].url,
        "http://10.0.0.2:30000": replicas[1].url,
        "localhost:30000": served.url,
        "localhost:29000": served.admin.url,
        "https://llm.example.com": served.url,
        "Qwen/Qwen3-8B": str(tokenizer_dir),
    }
    env = {"STOKER_URL": served.admin.url, "STOKER_ADMIN_URL": served.admin.url}
    env |= {"STOKER_BASE_URL": served.url, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}

    async def run(*command):
        child = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, env=os.environ | env, stdout=-1, stderr=subprocess.STDOUT
        )
        output, _ = await child.communicate()
        assert child.returncode == 0, (command, output.decode())
        return output.decode()

    def script(answer):
        for replica in replicas:
            replica.scripted = deque([json.dumps(answer)], 1)

    names = ("schema", "warm", "explain", "doctor", "status")
    lines = commands("curl ", *(f"stoker {name}" for name in names))
    assert len(lines) > 7
    for line in lines:
        for place, local in places.items():
            line = line.replace(place, local)
        script(invoice if line.startswith("curl") else "")
        said = await run("bash", "-c", line.replace("curl ", "curl -sS --fail-with-body "))
        assert "/v1/structured" not in line or "data" in json.loads(said)
    for page in (ROOT / "README.md", ROOT / "docs/applications.md"):
        script(invoice)
        assert "Acme" in await run(sys.executable, "-c", blocks("python", [page])[0])
