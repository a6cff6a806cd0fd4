"""Examines a request now and then, for an avoidable cache miss and for wrong token ids."""

import asyncio
from contextlib import suppress
from time import monotonic, thread_time
from typing import Any

from stoker.misses.avoidable import MIN_NEW_TOKENS, AvoidableMiss
from stoker.misses.divergence import prompt_of
from stoker.prompts.blocks import start_chain, unpack
from stoker.prompts.keyer import partition_of
from stoker.runtime.tasks import Tasks
from stoker.wire.apis import Shape
from stoker_router.proxy.attempt import Attempt

#: The share of one core that samples get. More gives steadier estimates, and slower requests.
CPU_SHARE = 0.01
CHECK_SECONDS = 60.0
_LARGEST_BODY = 512 * 1024
_RAW_FIELDS = {Shape.COMPLETION: "prompt", Shape.GENERATE: "text"}
_TEMPLATE_FIELDS = (
    "messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "reasoning",
    "continue_final_message",
)  # fmt: skip


class Sampler:
    """Picks the requests to examine, and does it in the background within a share of the CPU."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._is_resting = False

    def offer(self, attempt: Attempt) -> None:
        call, key, rendering = attempt.call, attempt.lease.key, attempt.endpoint.rendering
        if not key:
            return
        account = call.model.account
        tenant = call.tenant.metrics.name if call.tenant.identity else ""
        if not call.body or len(call.body.raw) > _LARGEST_BODY:
            account.count_prompt(tenant, key.tokens, 0)
            return
        fields, new = call.body.fields, key.tokens - attempt.recall.seen
        if new < MIN_NEW_TOKENS:
            new = 0
        elif not self._is_resting:
            self._is_resting = True
            if tenant not in account.sampled_tenants:
                account.sampled_tenants.add(tenant)
                new = 0  # there is nothing to compare it with, so it says nothing of the others
            self._tasks.start(self._sample(attempt, fields, tenant, new))
        account.count_prompt(tenant, key.tokens, new)
        if call.arrived >= rendering.check_tokens_at and (
            question := _to_tokenize(attempt, fields)
        ):
            rendering.check_tokens_at = monotonic() + CHECK_SECONDS
            self._tasks.start(self._check_tokens(attempt, fields, question))

    async def _sample(
        self, attempt: Attempt, fields: dict[str, Any], tenant: str, new: int
    ) -> None:
        try:
            miss, seconds = await asyncio.to_thread(_examine, attempt, fields)
            if new:
                attempt.call.model.account.count_sample(tenant, new, miss)
            del fields
            await asyncio.sleep(seconds / CPU_SHARE)
        finally:
            self._is_resting = False

    async def _check_tokens(
        self, attempt: Attempt, fields: dict[str, Any], question: dict[str, Any]
    ) -> None:
        call, worker = attempt.call, attempt.endpoint.worker
        keyer = attempt.endpoint.rendering.keyer

        def own_ids() -> list[int]:
            return unpack(keyer.tokens(keyer.prompts(call.api.shape, fields)[0]))

        # A template that prints the time may tick between the two, so ours is made twice.
        before = await asyncio.to_thread(own_ids)
        if (theirs := await worker.tokenize(question)) is not None:
            is_same = theirs == before or theirs == await asyncio.to_thread(own_ids)
            call.model.account.count_check(is_same)
            attempt.endpoint.rendering.tokens_differ = not is_same


def _examine(attempt: Attempt, fields: dict[str, Any]) -> tuple[AvoidableMiss | None, float]:
    call, keyer = attempt.call, attempt.endpoint.rendering.keyer
    began, model, shape, miss = thread_time(), call.model, call.api.shape, None
    with suppress(Exception):  # the engine took what the router cannot read closely
        partition, *_ = start_chain(model.name, *partition_of(shape, fields, call.adapter))
        prompt = prompt_of(keyer, shape, fields)
        miss = model.account.finder.examine(prompt, partition, attempt.recall.seen, keyer.encoder)
    return miss, thread_time() - began + 0.0002  # and the hand-over


def _to_tokenize(attempt: Attempt, fields: dict[str, Any]) -> dict[str, Any] | None:
    """What to ask the engine, for a request of plain text whose ids should be exact."""
    call, shape = attempt.call, attempt.call.api.shape
    if not attempt.endpoint.rendering.keyer.is_exact(shape) or fields.get("input_ids"):
        return None
    if shape in _RAW_FIELDS:
        prompt = fields.get(_RAW_FIELDS[shape])
        return {"model": call.model.name, "prompt": prompt} if isinstance(prompt, str) else None
    if shape is not Shape.CHAT:
        return None
    contents = (message.get("content") for message in fields["messages"])
    if any(p["type"] != "text" for parts in contents if isinstance(parts, list) for p in parts):
        return None
    return {"model": call.model.name} | {n: fields[n] for n in _TEMPLATE_FIELDS if n in fields}
