"""The hierarchical cache's host tier, on real SGLang and on the simulated replica alike."""

from dataclasses import replace

import pytest

from scripts.engines import kv_event_flags, real_engines
from stoker.wire.apis import Shape
from stoker_bench.model import CHAT_TEMPLATE
from tests.support import INSTANT, MODEL, chat, text, until

GPU_TOKENS, PAGE = 512, 16


@pytest.fixture
def tiered_engine(engine_dir):
    flags = [
        "--served-model-name", MODEL, "--chat-template", CHAT_TEMPLATE,
        "--max-total-tokens", GPU_TOKENS, "--page-size", PAGE,
        "--enable-hierarchical-cache", "--hicache-ratio", 2,
        "--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct",
        *kv_event_flags(),
    ]  # fmt: skip
    with real_engines(engine_dir, [flags]) as running:
        yield next(iter(running))


async def follow_a_prompt_through_the_tiers(bed, keyer, worker):
    """Only the engine's events tell the router of these prompts. Its GPU has room for one."""
    served, direct = await bed.router([worker]), bed.direct(worker)
    index, (replica,) = served.pool.index, served.pool.replicas.values()
    first, *others = (chat(text(seed, 280), max_tokens=1) for seed in range(6))
    key = keyer.key(Shape.CHAT, first, MODEL)

    async def after(*bodies, held, off_gpu):
        replies = [await direct.post(body) for body in bodies]
        await until(
            lambda: (
                index.match(key, replica.bit)[0][0] == held
                and index.off_gpu(replica.bit, key) == off_gpu
            )
        )
        return replies[-1]

    assert index.fill(replica.bit)[1] == 2 * GPU_TOKENS
    # The first event may come before the router listens. The next shows the gap.
    await after(first, others[0], held=256, off_gpu=256)
    assert (await after(first, held=256, off_gpu=0)).cached >= 256
    await after(*others[1:], held=0, off_gpu=0)
    assert (await direct.post(first)).cached < 64


async def test_the_router_follows_a_simulated_host_tier(bed, keyer):
    tiers = {"cache_tokens": GPU_TOKENS, "host_cache_tokens": 2 * GPU_TOKENS, "page_size": PAGE}
    (replica,) = await bed.replicas(kv_events=True, hardware=replace(INSTANT, **tiers))
    await follow_a_prompt_through_the_tiers(bed, keyer, replica)


@pytest.mark.engine
async def test_the_router_follows_a_real_host_tier(tiered_engine, bed, keyer):
    await follow_a_prompt_through_the_tiers(bed, keyer, tiered_engine)
