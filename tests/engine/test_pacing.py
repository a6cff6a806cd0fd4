import asyncio

import pytest

from stoker_bench.agents import over_http
from stoker_bench.agents.scripts import Message, Script, Turn
from stoker_bench.scenario import load_words
from stoker_bench.workloads.base import Span
from tests.engine.test_routing import flush
from tests.support import MODEL

pytestmark = [pytest.mark.engine, pytest.mark.long]


def agent(number):
    """From 250 tokens to 400. Six of them need twice one replica's cache."""
    messages, turns = [Message("user", (Span(10_000 * number, 230, unique=True),))], []
    for at in range(1, 8):
        turns.append(Turn(0.25, tuple(messages), 2))
        said = [Span(10_000 * number + 500 * at + n, size) for n, size in ((0, 2), (10, 12))]
        messages += [Message("assistant", (said[0],)), Message("user", (said[1],))]
    return Script(turns)


async def test_paced_agents_hit_their_histories_on_a_small_real_cache(bed, engines, tokenizer_dir):
    words, figures = await asyncio.to_thread(load_words, str(tokenizer_dir)), {}
    for is_off in (True, False):
        await flush(bed, engines)
        served = await bed.router(engines[:1], disable_pacing=is_off, health_check_interval_secs=1)
        log = await over_http.play([served.url], MODEL, words, [agent(n) for n in range(1, 7)])
        figures[is_off] = log.figures()
        print("without pacing:" if is_off else "with pacing:", figures[is_off])
    assert figures[False].hit_rate > figures[True].hit_rate + 0.2
    assert figures[False].failures == 0
