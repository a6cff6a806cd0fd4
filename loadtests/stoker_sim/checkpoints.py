"""Which prefixes of a sequence the engine keeps for reuse, by the kind of model.

A Mamba or sliding-window layer cannot go on from the middle of a cached prompt. The engine keeps
a checkpoint at the end, and adds one where it sees a later prompt branch off. So a shared system
prompt is first hit by the third request that has it.
"""

import math

from stoker_sim.hardware import Hardware
from stoker_sim.radix import Resume

#: The engine's `--mamba-track-interval`: how often the state is saved during decode.
_DECODE_GRID = 256

#: A prefix's length, and where in it a later prompt can go on from.
Checkpoint = tuple[int, Resume]


def after_prefill(hardware: Hardware, start: int, end: int, branch: int) -> list[Checkpoint]:
    """Tokens `start` to `end` were computed, of a prompt that leaves the tree at `branch`."""
    if hardware.state_grid:
        grid = math.lcm(hardware.state_grid, hardware.page_size)
        branch, end = branch // grid * grid, end // grid * grid
        # One pass saves one state, and the branch has the better claim.
        saved = branch if start < branch < end else end
        return [(saved, Resume.AT_END)] if saved > start else []
    if 0 < hardware.sliding_window < end:
        # One short of the end, so that the same prompt can be hit again.
        return [(at, Resume.AT_END) for at in (branch, end - 1) if start < at < end]
    return [(end, Resume.ANYWHERE)]


def after_decode(hardware: Hardware, prompt: int, end: int) -> list[Checkpoint]:
    """A request has finished, with KV for `end` tokens."""
    if hardware.state_grid:
        saved = end // _DECODE_GRID * _DECODE_GRID
        return [(saved, Resume.AT_END)] if saved > prompt else []
    return [(end, Resume.AT_END if 0 < hardware.sliding_window < end else Resume.ANYWHERE)]
