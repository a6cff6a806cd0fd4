"""Give each token of a prompt one cause."""

from typing import NamedTuple


class Split(NamedTuple):
    """Tokens, in the order in which they lie in a prompt."""

    cached: int = 0
    not_found: int = 0
    spilled: int = 0
    restarted: int = 0
    overflow: int = 0
    evicted: int = 0
    new: int = 0


MEANINGS = {
    "cached": "found in the cache",
    "not_found": "expected there, but not found",
    "spilled": "held by another replica",
    "restarted": "lost with a replica",
    "overflow": "evicted, as the working set is larger than the cache",
    "evicted": "seen before, and evicted",
    "new": "never seen before",
}


def split(
    prompt: int,
    cached: int,
    predicted: int,
    elsewhere: int,
    lost: int,
    seen: int,
    overflows: bool = False,
) -> Split:
    """Each number is the length of a prefix. The first two are the engine's own counts, and the
    parts add up to them. `overflows` marks an agent's turn while agents exceed the cache.
    """
    parts = []
    done = 0
    for reach in (cached, predicted, elsewhere, lost, seen if overflows else 0, seen, prompt):
        if reach > prompt:
            reach = prompt
        if reach > done:
            parts.append(reach - done)
            done = reach
        else:
            parts.append(0)
    return Split(*parts)
