"""A rate limit, as a bucket that holds one minute's allowance."""

import math
from dataclasses import dataclass

_SECONDS = 60


@dataclass(slots=True)
class Bucket:
    """A token bucket.

    It can be overdrawn, since an answer's length and other routers' spending are known late.
    """

    per_minute: float
    used: float = 0.0
    at: float = 0.0

    def wait(self, now: float) -> int:
        """Seconds until at least one is left; 0 if one is."""
        self.spend(0, now)
        return max(math.ceil((self.used + 1 - self.per_minute) * _SECONDS / self.per_minute), 0)

    def spend(self, amount: float, now: float) -> None:
        """A negative amount is a refund."""
        refilled = (now - self.at) * self.per_minute / _SECONDS
        self.used, self.at = max(max(self.used - refilled, 0) + amount, 0), now
