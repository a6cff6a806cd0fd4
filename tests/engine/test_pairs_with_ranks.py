"""A real prefill/decode pair with two data-parallel ranks on each side, and an adapter."""

import subprocess
from pathlib import Path

import pytest

from tests.engine.test_pairs import greedy, real_pair, text_of
from tests.support import CHAT, MODEL, text, until

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture
def pair(engine_dir, tmp_path):
    script = Path(__file__).with_name("make_adapter.py")
    subprocess.run(
        [engine_dir / "bin/python", script, engine_dir / "model", tmp_path / "a"], check=True
    )
    flags = "--dp-size", 2, "--lora-backend", "torch_native", "--lora-paths", f"a={tmp_path}/a"
    with real_pair(engine_dir, *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as sides:
        yield sides


async def test_every_two_ranks_write_the_same_text_and_an_adapter_writes_another(pair, bed):
    served = await bed.router(pair.values())
    await until(lambda: len(served.pool.decoders) == len(served.usable) == 2)
    texts = {}
    for seed in range(64):  # a salt moves the prompt to another home, and changes no token
        reply = await served.post(greedy(CHAT, tokens=4, cache_salt=text(seed, 5)))
        texts[reply.replica, reply.headers["x-stoker-decode"]] = text_of(CHAT, reply.json)
        if len(texts) == 4:
            break
    assert (len(texts), len(set(texts.values()))) == (4, 1)
    adapted = [await served.post(greedy(CHAT, tokens=4, model=f"{MODEL}:a")) for _ in range(2)]
    first, second = (text_of(CHAT, reply.json) for reply in adapted)
    assert first == second not in texts.values()
