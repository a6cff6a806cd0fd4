import asyncio
from collections import Counter

import pytest

from stoker.registry.service import Registry
from stoker.schemas.modes import Kind
from stoker.screening import screener
from stoker_router.http.errors import RouterError
from stoker_router.structured.checker import Checker
from tests.support import until

pytestmark = pytest.mark.slow


@pytest.fixture
async def registry(tmp_path):
    registry = await asyncio.to_thread(Registry.open, None, str(tmp_path))
    yield registry
    await registry.close()


@pytest.mark.parametrize("text", ['{"type": "null"}', '{"$ref": "#"}'], ids=["good", "refused"])
async def test_a_burst_of_one_new_schema_is_prepared_once(registry, monkeypatch, text):
    prepare, calls = registry.screener.prepare, Counter()
    monkeypatch.setattr(
        registry.screener, "prepare", lambda *job: calls.update([job]) or prepare(*job)
    )
    checker = Checker(registry)
    burst = (checker.grammar_of_schema("a", text) for _ in range(50))
    answers = await asyncio.gather(*burst, return_exceptions=True)
    assert calls == {(Kind.JSON, text): 1}
    assert all(isinstance(a, RouterError) if "$ref" in text else a == text for a in answers)


async def test_one_tenants_schemas_and_answers_do_not_hold_up_anothers(registry, monkeypatch):
    started, stalled = [], asyncio.Event()

    async def stall(child, job):
        """Each of the flood's jobs keeps its child for as long as the test lasts."""
        if "flood" in str(job):
            started.append(job)
            await stalled.wait()
        return await exchange(child, job)

    exchange = screener._exchange
    monkeypatch.setattr(screener, "_exchange", stall)
    checker = Checker(registry)
    texts = [f'{{"title": "flood {number}"}}' for number in range(10)]
    flood = asyncio.gather(
        *(checker.grammar_of_schema("a", text) for text in texts),
        *(checker.validate("a", Kind.JSON, text, 1) for text in texts),
    )
    await until(lambda: len(started) >= 2)
    async with asyncio.timeout(60):
        assert await checker.grammar_of_schema("b", "{}") == "{}"
        assert await checker.validate("b", Kind.JSON, "{}", 1) is None
    stalled.set()
    await flood
