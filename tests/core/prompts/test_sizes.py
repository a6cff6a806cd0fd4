"""A key's size: thinking and media count, and no prompt costs more than a context does."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import msgspec
import pytest

from stoker.prompts.blocks import Key, depth_of, extend, start_chain, tokens_in
from stoker.prompts.dialect import Dialect, Release
from stoker.prompts.encoder import Encoder
from stoker.prompts.loading import ModelFiles
from stoker.prompts.tokenizer import read_tokenizer
from stoker.wire.apis import Shape
from tests.support import MODEL, chat, text

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "hello"}


def picture(name):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name}"}}


def with_pictures(*names, then="What are these?"):
    return chat([*map(picture, names), {"type": "text", "text": then}])


@pytest.fixture(scope="module")
def tokenizer(tokenizer_dir):
    return read_tokenizer(tokenizer_dir)


@pytest.fixture
def watched(tokenizer):
    """A keyer, and the length of each text that it has tokenized."""
    lengths = []

    def encode(piece, **options):
        lengths.append(len(piece))
        return tokenizer.encode(piece, **options)

    encoder = Encoder(SimpleNamespace(encode=encode, added_tokens=tokenizer.added_tokens))
    lengths.clear()
    return ModelFiles(encoder=encoder).keyer(), lengths


@pytest.mark.parametrize("release", Release)
@pytest.mark.parametrize(("parser", "is_read"), [("qwen3", True), (None, False)])
def test_earlier_thinking_counts_where_the_engine_shows_it_to_the_model(
    model_files, release, parser, is_read
):
    thinking = {"type": "thinking", "thinking": text(1, 2000), "signature": ""}
    body = {"messages": [USER, {"role": "assistant", "content": [thinking]}, USER]}
    key = model_files.keyer(dialect=Dialect(release, parser)).key(Shape.MESSAGES, body, MODEL)
    assert (key.tokens > 2000, tokens_in(len(key.blocks)) > 1700) == (is_read, is_read)


def test_media_take_up_blocks_that_a_later_turn_shares(model_files):
    keyer, first = model_files.keyer(), with_pictures(*"abcd")
    later = first | {"messages": [*first["messages"], {"role": "assistant", "content": "a"}, USER]}
    one, two, other = (
        keyer.key(Shape.CHAT, body, MODEL) for body in (first, later, with_pictures(*"abcx"))
    )
    assert one.tokens > 6000 and len(one.blocks) == depth_of(one.tokens)
    assert (two.blocks[: len(one.blocks)], two.opening) == (one.blocks, one.opening)
    assert other.blocks[:32] == one.blocks[:32] and other.blocks[-1] != one.blocks[-1]
    ids = keyer.tokens(keyer.prompts(Shape.CHAT, first)[0])
    assert one.blocks == extend(start_chain(MODEL), ids)[1]
    video = chat([{"type": "video_url", "video_url": {"url": "clip.mp4"}}])
    assert keyer.key(Shape.CHAT, video, MODEL).tokens > 8000


@pytest.mark.parametrize("real", [256, 2000, 9000])
def test_the_size_of_media_is_corrected_by_usage_and_their_blocks_stay(model_files, real):
    keyer = model_files.keyer()
    first = keyer.key(Shape.CHAT, with_pictures(*"abcd"), MODEL)
    keyer.media_sizes.learn(first, first.text_tokens + 4 * real)
    again, other = (keyer.key(Shape.CHAT, with_pictures(*p), MODEL) for p in ("abcd", "x"))
    assert (again.tokens - again.text_tokens, other.tokens - other.text_tokens) == (4 * real, real)
    assert again.blocks == first.blocks[: depth_of(again.tokens)]
    assert again.opening.digest == first.opening.digest and again.opening.tokens <= again.tokens


def test_a_key_with_media_is_sent_to_other_routers_like_any_other(model_files):
    key = model_files.keyer().key(Shape.CHAT, with_pictures("a"), MODEL)
    plain = Key(*(getattr(key, name) for name in Key.__dataclass_fields__))
    assert msgspec.msgpack.encode(key) == msgspec.msgpack.encode(plain)


def test_text_that_looks_like_a_placeholder_is_text(keyer):
    assert keyer.key(Shape.CHAT, chat("<video 0123456789abcdef>"), MODEL).tokens < 100


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (Shape.COMPLETION, lambda: {"prompt": "1,2" * 7_000_000}),
        (Shape.CHAT, lambda: chat("some words " * 2_000_000)),
        (Shape.CHAT, lambda: chat("?", system="some words " * 2_000_000)),
        (Shape.CHAT, lambda: with_pictures(*map(str, range(3000)))),
        (Shape.GENERATE, lambda: {"input_ids": [7] * 4_000_000}),
    ],
    ids=["digits", "words", "system prompt", "pictures", "ids"],
)
def test_work_stops_at_the_largest_context(watched, shape, body):
    keyer, lengths = watched
    keyer.set_context(8192)
    key = keyer.key(shape, body(), MODEL)
    assert sum(lengths) < 300_000 and tokens_in(len(key.blocks)) < 300_000
    assert key.tokens > 3_000_000
    assert key.opening is None or key.opening.depth <= len(key.blocks)


def test_a_huge_batch_is_tokenized_in_part_and_measured_whole(watched, monkeypatch):
    monkeypatch.setattr("stoker.prompts.keyer._BATCH_TOKENS", 10_000)
    (keyer, lengths), prompts = watched, [f"{number} " + "time " * 20 for number in range(20_000)]
    assert 400_000 < keyer.key(Shape.COMPLETION, {"prompt": prompts}, MODEL).tokens < 600_000
    assert len(lengths) < 500


def test_a_prompt_that_just_fits_has_its_whole_key(model_files):
    body, keyer = chat(text(1, 9000)), model_files.keyer()
    whole = keyer.key(Shape.CHAT, body, MODEL)
    keyer.set_context(whole.tokens)
    assert keyer.key(Shape.CHAT, body, MODEL) == whole


def test_threads_that_meet_one_new_prompt_tokenize_it_once(watched):
    (keyer, lengths), prompt, together = watched, text(1, 30_000), Barrier(4)

    def key(_):
        together.wait()
        return keyer.key(Shape.COMPLETION, {"prompt": prompt}, MODEL).tokens

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(key, range(4)))) == 1
    assert sum(length for length in lengths if length > 128) <= len(prompt)
