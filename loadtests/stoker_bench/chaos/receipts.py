"""What the callers were told that they used, to hold against the routers' ledger."""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from stoker_bench.chaos.parts import KEYS, Part

#: A router writes each second, but the fault before its death may have kept it from that.
_UNWRITTEN_SECONDS = 10
EXACT, BOUNDED = "equal to its receipts", "within what a dead router or a lost client leaves open"


class Receipt(NamedTuple):
    """One call's answer tokens: all that it asked for, which it got if it ended whole."""

    key: str
    router: Part
    began: float
    ended: float
    tokens: int
    is_whole: bool

    @property
    def is_certain(self) -> bool:
        until = self.ended + _UNWRITTEN_SECONDS
        return self.is_whole and not any(self.began <= at <= until for at in self.router.kills)


def audit(receipts: list[Receipt], ledger: Counter[str]) -> Counter[str]:
    """How each tenant's output tokens in the ledger compare with its receipts."""
    least: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for receipt in receipts:
        least[receipt.key] += receipt.tokens * receipt.is_certain
        most[receipt.key] += receipt.tokens
    return Counter(
        _finding(least[key], ledger[f"key:{sha256(key.encode()).hexdigest()[:12]}"], most[key])
        for key in KEYS
        if most[key]
    )


def _finding(least: int, counted: int, most: int) -> str:
    if not least <= counted <= most:
        return f"a tenant's ledger has too {'few' if counted < least else 'many'} tokens"
    return EXACT if least == most else BOUNDED
