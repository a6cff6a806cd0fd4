import gzip
import json
import subprocess
import sys

import pytest

from stoker.prompts.blocks import unpack
from stoker_cli.main import run
from tests.support import chat

WORKER = ["--worker-urls", "http://127.0.0.1:1"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "COMMAND"),
        (["router", *WORKER, "--service-discovery"], "two sources"),
        (["router", *WORKER, "--prot", "1"], "--prot"),
        (["router", *WORKER, "--port", "70000"], "from 0 to 65535"),
        (["router", *WORKER, "--picker-port", "grpc"], "from 0 to 65535"),
        (["router", *WORKER, "--policy", "best"], "round_robin"),
        (["router", "--worker-urls", "localhost:30000"], "http://HOST:PORT"),
        (["router", "--worker-urls", "http://a:1\r\nhttp://b:2"], "http://HOST:PORT"),
        (["router", "--worker-urls", "http://a:1/ http://b:2/"], "http://HOST:PORT"),
        (["router", "--worker-urls", "http://a:1/,http://b:2/"], "http://HOST:PORT"),
        (["router", *WORKER, "--client-key", "$(CLIENT_KEY)"], "not filled in"),
        (["tokenize", "--tokenizer-path", "/absent", "-"], "no such folder"),
        (["bench", "compare", "--contenders", "nginx"], "nginx"),
        (["bench", "compare", "--url", "http://127.0.0.1:1"], "--rate"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(words, cause, capsys):
    assert run(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_windows_line_ending_is_no_part_of_a_flag(monkeypatch):
    monkeypatch.setattr("stoker_router.serve.serve", (served := []).append)
    words = ["--worker-urls", "http://a:1/", "http://b:2", "--api-key", "k", "--disable-queue"]
    assert run(["router", *words]) == run(["router", *(f"{w}\r" for w in words), "\r"]) == 0
    assert served[0] == served[1]


@pytest.mark.parametrize("ending", ["\r", "/\r\n", " ", "\t"])
async def test_a_worker_url_is_served_without_the_space_after_it(bed, ending):
    (replica,) = await bed.replicas()
    reply = await (await bed.router([replica.url + ending])).post(chat())
    assert (reply.status, reply.replica) == (200, replica.url)


def test_variables_stand_for_flags_but_a_service_link_does_not(monkeypatch):
    monkeypatch.setattr("stoker_router.serve.serve", (served := []).append)
    monkeypatch.setenv("STOKER_WORKER_URLS", "http://a:1, http://b:2")
    monkeypatch.setenv("STOKER_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("STOKER_HOST", "::")
    monkeypatch.setenv("STOKER_POLICY", "round_robin")
    assert run(["router", "--policy", "cache_aware"]) == 0
    (settings,) = served
    assert settings.worker_urls == ("http://a:1", "http://b:2")
    assert (settings.port, settings.host, settings.policy) == (30000, "::", "prefix")


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda lines: lines.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda lines: lines.encode("utf-16"),
        lambda lines: gzip.compress(lines.rstrip().encode()),
    ],
)
def test_tokenize_prints_ids_however_the_file_was_saved(
    save, tmp_path, tokenizer_dir, model_files, capsys
):
    rows = [{"request": chat("é")}, {"prompt": ["a", "b"]}, {"input_ids": [5, 6]}]
    (file := tmp_path / "log").write_bytes(
        save("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows))
    )
    assert run(["tokenize", "--tokenizer-path", str(tokenizer_dir), str(file)]) == 0
    first, *others = map(json.loads, capsys.readouterr().out.splitlines())
    ending = unpack(model_files.encoder.encode("é<|im_end|>\n<|im_start|>assistant\n"))
    assert first[-len(ending) :] == ending
    assert others == [[unpack(model_files.encoder.encode(letter)) for letter in "ab"], [5, 6]]


def test_an_empty_chat_template_is_refused(tmp_path, tokenizer_dir, capsys):
    (file := tmp_path / "chat.jinja").touch()
    flags = "--tokenizer-path", str(tokenizer_dir), "--chat-template", str(file)
    assert run(["tokenize", *flags, "-"]) == 2
    assert "chat.jinja: the chat template is empty" in capsys.readouterr().err


def test_tokenize_names_the_line_at_fault(tmp_path, tokenizer_dir, capsys):
    (file := tmp_path / "log").write_text('{"prompt": "a"}\n\n{"messages": [{}]}\n')
    assert run(["tokenize", "--tokenizer-path", str(tokenizer_dir), str(file)]) == 2
    assert capsys.readouterr().err.endswith("line 3: 'role' is missing\n")


def test_help_loads_no_heavy_library():
    program = "import sys, stoker_cli.main as m; m.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"aiohttp", "tokenizers", "redis", "rich", "jinja2", "pydantic"} & set(loaded)


def test_generated_files_are_current(pytestconfig):
    from scripts.generate import from_code

    stale = [
        n for n, text in from_code().items() if (pytestconfig.rootpath / n).read_text() != text
    ]
    assert stale == [], "run make generate"
