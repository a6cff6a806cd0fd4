"""Time a replica's prefill and decode, beside what a hardware profile predicts.

The times are the engine's own, from `/v1/loads`, so HTTP and tokenizing are left out.
"""

import asyncio
import random
from typing import NamedTuple

import aiohttp
import msgspec

from stoker.wire.reports import Loads, RankLoad
from stoker_bench.replay import client_session
from stoker_bench.tables import Table
from stoker_sim.hardware import Hardware, attention_pairs

_ANSWER_TOKENS = 24
_TOKEN_IDS = range(100, 30_000)  # in any model's vocabulary
_PATIENCE_SECONDS = 600


class Timing(NamedTuple):
    """One kind of step, in seconds."""

    what: str
    measured: float
    predicted: float


async def time_steps(url: str, hardware: Hardware, unit: int) -> list[Timing]:
    """The replica must be idle. The longest prompt has five times `unit` tokens."""
    timings = []
    async with client_session() as session, asyncio.timeout(_PATIENCE_SECONDS):
        await _serve(session, url, [_prompt(unit)], _ANSWER_TOKENS)  # the first pass compiles
        prompt: list[int] = []
        for new, cached in ((unit, 0), (4 * unit, 0), (unit, 4 * unit)):
            prompt = prompt[:cached] + _prompt(new)
            before, after = await _serve(session, url, [prompt], 1)
            seconds = (after.total_prefill_busy_us - before.total_prefill_busy_us) / 1e6
            predicted = hardware.prefill_seconds(new, attention_pairs(new, cached))
            timings.append(Timing(f"prefill of {new} after {cached} cached", seconds, predicted))
        for batch in (1, 8):
            prompts = [_prompt(unit) for _ in range(batch)]
            before, after = await _serve(session, url, prompts, _ANSWER_TOKENS)
            moments = zip(after.decode_moments or (), before.decode_moments or (), strict=True)
            steps, requests, micros, *_ = (now - then for now, then in moments)
            running = requests / steps
            predicted = hardware.step_seconds(running, running * (unit + _ANSWER_TOKENS / 2))
            timings.append(
                Timing(f"decode step of {batch} x {unit}", micros / steps / 1e6, predicted)
            )
    return timings


def timing_table(title: str, timings: list[Timing]) -> Table:
    rows = [
        [what, f"{measured * 1000:,.1f}", f"{predicted * 1000:,.1f}", f"{measured / predicted:.2f}"]
        for what, measured, predicted in timings
    ]
    return Table(title, ["tokens", "measured ms", "profile ms", "ratio"], rows)


def _prompt(tokens: int) -> list[int]:
    return random.choices(_TOKEN_IDS, k=tokens)


async def _serve(
    session: aiohttp.ClientSession, url: str, prompts: list[list[int]], answer: int
) -> tuple[RankLoad, RankLoad]:
    """The replica's reports from before and after these prompts."""

    async def report() -> RankLoad:
        async with session.get(f"{url}/v1/loads", raise_for_status=True) as response:
            return msgspec.json.decode(await response.read(), type=Loads).loads[0]

    before = await report()
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": answer, "ignore_eos": True}}
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        await response.read()
    # A report is a snapshot, which the engine brings up to date when it falls idle.
    while (after := await report()).work_done == before.work_done or after.num_running_reqs:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return before, after
