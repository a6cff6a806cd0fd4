"""What a call does when a replica turns out not to know its adapter."""

import asyncio
import re
from time import monotonic

from stoker_router.fleet.fleet import Fleet
from stoker_router.proxy.attempt import Attempt

_NEVER_LOADED = re.compile(rb"has never been loaded|LoRA is not enabled")
#: For a declared adapter that no replica has, as after the loss of its only one.
WAIT_SECONDS = 10.0
_LOOK_SECONDS = 0.1
#: One that has evicted it loads it again, but only a try shows which one that is.
_MOST_TRIES = 16


def lacks_adapter(failed: Attempt) -> bool:
    return bool(failed.call.adapter and _NEVER_LOADED.search(failed.exchange.held()[:1024]))


async def find_adapter(failed: Attempt, fleet: Fleet) -> bool:
    """Whether another try is worth making. The replica is then ruled out, unless it has it now."""
    call, unfit, replica = failed.call, failed.history.unfit, failed.at_fault.replica
    model, name = call.model, call.adapter
    is_coming = name in fleet.declared_adapters and not model.replicas_with(name)
    if is_coming and not failed.history.has_waited_for_adapter:
        failed.history.has_waited_for_adapter = True
        give_up_at = monotonic() + WAIT_SECONDS
        while not model.replicas_with(name) and monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        if model.replicas_with(name):
            return True
    unfit.append(replica.name)
    return len(unfit) < _MOST_TRIES
