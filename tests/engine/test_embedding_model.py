"""An engine that only reads, with no cache, serving isolated tenants."""

import pytest

from scripts.engines import real_engines
from tests.support import MODEL, as_tenant

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture
def embedder(engine_dir):
    flags = ["--served-model-name", MODEL, "--max-total-tokens", 1024]
    with real_engines(engine_dir, [[*flags, "--is-embedding", "--disable-radix-cache"]]) as running:
        yield next(iter(running))


async def test_an_isolated_tenant_gets_the_engines_own_embeddings_and_ranks(bed, embedder):
    served, direct = await bed.router([embedder], isolate_tenants=True), bed.direct(embedder)
    embed = {"model": MODEL, "input": "the world"}
    rerank = {"model": MODEL, "query": "the world", "documents": ["is round", "has seas"]}

    async def answers(port):
        embedded = await port.post(embed, "/v1/embeddings", **as_tenant("a"))
        ranked = await port.post(rerank, "/v1/rerank", **as_tenant("a"))
        assert (embedded.status, ranked.status) == (200, 200), (embedded.body, ranked.body)
        return embedded.json["data"], [(each["index"], each["document"]) for each in ranked.json]

    assert await answers(served) == await answers(direct)
