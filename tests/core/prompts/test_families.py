"""Files that the small test model does not have. tests/engine compares the rest with SGLang."""

import base64
import json
import shutil

import pytest

from stoker.errors import StokerError
from stoker.prompts.blocks import extend, start_chain, unpack
from stoker.prompts.dialect import Dialect, Release
from stoker.prompts.loading import load_model_files
from stoker.wire.apis import Shape
from tests.support import MODEL, chat, text

WORDS = [b"hi", b" hi", b"12", b"123", b"1234", "好".encode()[:2], "好".encode(), "a好".encode()]
END = 256 + len(WORDS)


@pytest.fixture
def kimi(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + WORDS
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    config = {"added_tokens_decoder": {str(END): {"content": "<|im_end|>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    template = "{% if tools %}{{ tools | tojson }}{% endif %}{{ messages[0].content }}<|im_end|>"
    (tmp_path / "chat_template.jinja").write_text(template)
    return tmp_path


def test_a_model_with_only_a_tiktoken_file_has_its_template_and_ids(kimi):
    keyer = load_model_files(str(kimi)).keyer()
    ids = unpack(keyer.tokens(keyer.prompts(Shape.CHAT, chat("hi hi1234a好"))[0]))
    # Digits go in threes, and Han apart from other letters, whatever the vocabulary has.
    assert ids == [256, 257, 259, ord("4"), ord("a"), 262, END]
    assert keyer.is_exact(Shape.CHAT) and keyer.encoder.decode(ids) == "hi hi1234a好<|im_end|>"


@pytest.mark.parametrize("prompt", [text(1, 2000), " " * 200_000], ids=["words", "spaces"])
def test_long_prompts_have_the_blocks_of_their_tiktoken_ids(kimi, prompt):
    encoder, start = load_model_files(str(kimi)).encoder, start_chain(MODEL)
    assert encoder.walk(start, prompt)[:2] == extend(start, encoder.encode(prompt))


def test_tools_are_sorted_for_a_kimi_whose_code_sorts_them(kimi):
    (kimi / "tokenization_kimi.py").write_text("tools = deep_sort_dict(tools)")
    body = chat("hi", tools=[{"type": "function", "function": {"name": "a", "description": "b"}}])
    (prompt,) = load_model_files(str(kimi)).keyer().prompts(Shape.CHAT, body)
    assert prompt.text.startswith(
        '[{"defer_loading": null, "function": {"description": "b", "name"'
    )


@pytest.mark.parametrize("content", ["not base64!", "QQ== 0"])
def test_a_broken_tiktoken_file_is_named(kimi, content):
    (kimi / "tiktoken.model").write_text(content)
    with pytest.raises(StokerError, match=r"tiktoken\.model is not valid"):
        load_model_files(str(kimi))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "approximate"),
    [
        ("GptOssForCausalLM", {Shape.RESPONSES}),
        ("DeepseekV4ForCausalLM", {Shape.CHAT, Shape.MESSAGES, Shape.RESPONSES}),
    ],
)
def test_routes_that_the_engine_renders_in_code_are_approximate(
    tokenizer_dir, tmp_path, architecture, approximate
):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_dir / name, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    keyer = load_model_files(str(tmp_path)).keyer()
    assert {shape for shape in Shape if not keyer.is_exact(shape)} == approximate


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("0.5.9", "0.5.22"),
        ("0.5.23.post1", "0.5.23"),
        ("v1.0.1", "1.0.1"),
        ("2.0.0rc1", "1.0.1"),
        ("0.0.0.dev1+g1234", "1.0.1"),
        ("", "1.0.1"),
    ],
)
def test_a_version_renders_as_the_nearest_known_release(version, release):
    assert str(Release.of(version)) == release


@pytest.mark.parametrize(
    ("release", "function", "after"),
    [
        ("0.5.22", '"description": null, "name": "a", "parameters": null, "strict": false', True),
        ("0.5.23", '"name": "a", "description": null, "parameters": null', True),
        ("1.0.1", '"name": "a", "description": null, "parameters": null', False),
    ],
)
def test_each_release_has_its_own_form_of_a_tool(kimi, release, function, after):
    keyer = load_model_files(str(kimi)).keyer(dialect=Dialect(Release.of(release)))
    (prompt,) = keyer.prompts(Shape.CHAT, chat("", tools=[{"function": {"name": "a"}}]))
    deferred = ', "defer_loading": null' if after else ""
    assert (
        prompt.text == f'[{{"type": "function", "function": {{{function}}}{deferred}}}]<|im_end|>'
    )
