"""Downloads, from a stand-in for a Hub mirror that serves files and has no listings."""

import threading
from base64 import b64encode
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import close_session, constants

from stoker.errors import StokerError
from stoker.prompts.loading import load_model_files

pytestmark = pytest.mark.slow

NAME, TEMPLATE = "org/model", "{{ messages[0].content }}"


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.removeprefix(f"/{NAME}/resolve/main/")
        self.server.asked.append(name)
        if name in self.server.unreachable:
            return None  # the connection closes with no answer
        content = self.server.files.get(name, b"")
        self.send_response(200 if content else 404)
        self.send_header("content-length", len(content))
        if content:
            self.send_header("etag", sha1(content).hexdigest())
            self.send_header("x-repo-commit", "1" * 40)
        elif self.server.explains_404:
            self.send_header("x-error-code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(params=[True, False], ids=["the Hub's 404", "a bare 404"])
def hub(request, tokenizer_dir, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.explains_404 = request.param
        server.asked, server.unreachable = [], set()
        server.files = {
            "tokenizer.json": (tokenizer_dir / "tokenizer.json").read_bytes(),
            "chat_template.jinja": TEMPLATE.encode(),
        }
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
        close_session()


def test_a_model_loads_without_a_listing(hub):
    files = load_model_files(NAME)
    assert files.encoder.has_tokenizer and files.templates == {"default": TEMPLATE}


def test_a_template_that_cannot_be_fetched_is_an_error_until_it_can(hub):
    hub.unreachable = {"chat_template.jinja"}
    for _ in range(2):  # the first try must not leave a cache that passes for a whole one
        with pytest.raises(StokerError, match=f"cannot read the tokenizer {NAME}"):
            load_model_files(NAME)
    hub.unreachable = set()
    assert load_model_files(NAME).templates == {"default": TEMPLATE}


def test_a_filled_cache_serves_offline(hub, monkeypatch):
    load_model_files(NAME)
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model_files(NAME).templates == {"default": TEMPLATE}
    assert hub.asked == []


def test_a_filled_cache_serves_while_the_hub_is_down(hub):
    load_model_files(NAME)
    hub.unreachable = set(hub.asked)
    assert load_model_files(NAME).templates == {"default": TEMPLATE}


def test_a_repository_without_a_tokenizer_is_named(hub):
    del hub.files["tokenizer.json"]
    with pytest.raises(StokerError, match=f"{NAME}.*404"):
        load_model_files(NAME)


def test_a_repository_with_only_a_tiktoken_file_loads_and_then_serves_offline(hub, monkeypatch):
    del hub.files["tokenizer.json"]
    lines = (b"%b %d\n" % (b64encode(bytes([byte])), byte) for byte in range(256))
    hub.files |= {"tiktoken.model": b"".join(lines), "tokenization_kimi.py": b"# not run"}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        files = load_model_files(NAME)
        assert files.encoder.decode([104, 105]) == "hi" and files.templates == {"default": TEMPLATE}
