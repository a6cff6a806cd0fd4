"""How far an engine's warming has come."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    #: By the wall clock, like the times in a pod.
    up_since: float | None = None
    #: Whether the engine has had all that its budget allows.
    is_settled: bool = False
    is_cut_short: bool = False
    #: Whether nothing is left to send, either.
    is_idle: bool = False
    summary: str = ""
    #: What keeps the whole engine from being warmed.
    problem: str | None = None
    #: What went wrong with single items.
    failures: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.problem, *self.failures))))
