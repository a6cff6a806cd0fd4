import asyncio

import pytest

from scripts.engines import real_engines
from stoker_bench.model import CHAT_TEMPLATE
from tests.router.proxy.test_continuing import USAGE, told
from tests.support import CHAT, Reply, as_tenant, request_for, text, until

pytestmark = pytest.mark.engine
STORY = "Write a story about a fox in the café «Ünïcode»."


async def test_answers_whose_replica_is_killed_midway_arrive_whole(bed, engines, engine_dir):
    greedy = {"temperature": 0}
    asked = {
        CHAT: request_for(CHAT, STORY, tokens=60, **greedy, **USAGE),
        "/v1/completions": request_for(
            "/v1/completions", "Once upon a", tokens=60, **greedy, **USAGE
        ),
        "/generate": {"text": "The fox said", "sampling_params": {"max_new_tokens": 60} | greedy},
    }
    flags = ["--served-model-name", "smol", "--chat-template", CHAT_TEMPLATE]
    starting = real_engines(engine_dir, [[*flags, "--max-total-tokens", 1200]])
    ((url, doomed),) = (await asyncio.to_thread(bed.enter_context, starting)).items()
    served, begun = await bed.router([url]), asyncio.Barrier(len(asked) + 1)

    async def stream(path):
        async with served.open(path, asked[path] | {"stream": True}) as response:
            first = [await response.content.readuntil(b"\n\n") for _ in range(10)]
            await begun.wait()
            return Reply(response.status, response.headers, b"".join(first) + await response.read())

    streams = asyncio.gather(*map(stream, asked))
    await until(lambda: served.in_flight == len(asked))
    served.router.fleet.add(engines[0], engines[0])
    await until(lambda: len(served.usable) == 2)
    await begun.wait()
    await asyncio.to_thread(doomed.kill)
    survivors = await streams
    assert served.metric("resumed_streams_total") == len(asked)
    direct = bed.direct(engines[1])
    wholes = await asyncio.gather(*(direct.post(b | {"stream": True}, p) for p, b in asked.items()))
    assert [told(reply) for reply in survivors] == [told(reply) for reply in wholes]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/generate"])
async def test_isolation_holds_in_the_real_cache(bed, engines, path):
    served, cached = await bed.router(engines[:1], isolate_tenants=True), []
    for tenant in "aba":
        reply = await served.post(
            request_for(path, text(1, 30), tokens=4), path, **as_tenant(tenant)
        )
        assert reply.status == 200
        cached.append(served.metric("cached_tokens_total"))
    assert cached[:2] == [0, 0] and cached[2] >= 29
