"""How far an engine's warming has come."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    """The state of one engine's warming, for its gate, the metrics and the status."""

    #: When the engine first answered, by the wall clock, like the times in a pod.
    up_since: float | None = None
    #: Whether warming is complete or has used up its time. The gate may then open.
    is_finished: bool = False
    ran_out_of_time: bool = False
    #: Whether the grammars that missed the time budget have been sent too.
    is_idle: bool = False
    summary: str = ""
    #: What keeps the whole engine from being warmed.
    problem: str | None = None
    #: What went wrong with single items.
    failures: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.problem, *self.failures))))
