import asyncio
from time import monotonic

import pytest

from stoker.runtime.tasks import Tasks, timeout_unless_stalled


async def test_a_loop_that_fails_is_logged_and_restarted_ever_more_slowly(monkeypatch, caplog):
    pauses, sleep = [], asyncio.sleep

    async def instant(seconds):
        pauses.append(seconds)
        await sleep(0)

    async def fragile():
        if len(pauses) < 9:
            raise KeyError

    monkeypatch.setattr(asyncio, "sleep", instant)
    await Tasks().supervise(fragile)
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    assert caplog.text.count("fragile failed, and is restarted") == 9


async def test_a_stall_of_the_loop_does_not_use_up_a_timeout():
    async with timeout_unless_stalled(0.02):
        stall_ends = monotonic() + 0.1
        while monotonic() < stall_ends:
            pass
        for _ in range(4):  # the turns of the loop that a connection needs
            await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        async with timeout_unless_stalled(0.02):
            await asyncio.Future()
