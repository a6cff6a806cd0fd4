"""What a run of agents measured."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stoker_bench.agents.scripts import Kind, Script
from stoker_bench.results import Outcome, percentile


@dataclass(frozen=True, slots=True)
class Figures:
    """Times are in seconds. A turn lasts from when it is sent to the end of its answer."""

    batch: float
    hit_rate: float
    turn_p50: float
    turn_p95: float
    longest_turn: float
    #: These two cover every request, the chats' too. A hold is time spent in a router.
    failures: int
    longest_hold: float
    #: The longest wait of a large prompt for its first token.
    large_first_token: float | None
    chat_p90: float | None


class Log:
    """The outcomes of a run so far, and whether its batch has ended."""

    def __init__(self, scripts: Sequence[Script], at_least: float = 0.0) -> None:
        """Chats go on until the batch has ended, and for `at_least` seconds."""
        self.outcomes: dict[Kind, list[Outcome]] = defaultdict(list)
        self._turns_left = sum(len(script.turns) for script in scripts)
        self._end = at_least

    def add(self, kind: Kind, outcome: Outcome, now: float) -> None:
        self.outcomes[kind].append(outcome)
        if kind is not Kind.CHAT:
            self._turns_left -= 1
            self._end = max(self._end, now)

    def is_over(self, now: float) -> bool:
        return not self._turns_left and now >= self._end

    def figures(self) -> Figures:
        large, chats = self.outcomes[Kind.LARGE], self.outcomes[Kind.CHAT]
        turns = self.outcomes[Kind.AGENT] + large
        times = [outcome.total for outcome in turns] or [0.0]
        return Figures(
            self._end,
            sum(each.cached or 0 for each in turns) / max(sum(each.prompt for each in turns), 1),
            percentile(times, 0.5),
            percentile(times, 0.95),
            max(times),
            sum(outcome.failed for outcome in turns + chats),
            max((outcome.queued for outcome in turns + chats), default=0.0),
            max((outcome.first_token for outcome in large), default=None),
            percentile([outcome.first_token for outcome in chats], 0.9) if chats else None,
        )
