"""The engine that a job warms."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Target:
    """One run of one engine. Two targets are equal only if their caches are the same ones."""

    #: As the routers know it: a pod's name, or a URL.
    name: str
    url: str
    pod_uid: str = ""
    restarts: int = 0
    #: Its readiness gate is closed, so it serves nobody yet.
    is_gated: bool = field(default=False, compare=False)
    #: Its pod is being deleted or evicted, so no item is to blame if it dies.
    is_leaving: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        run = f" ({self.pod_uid}, restart {self.restarts})" if self.pod_uid else ""
        return self.name + run
