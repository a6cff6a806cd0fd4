"""When a pod's readiness gate opens and closes."""

import re
from datetime import UTC, datetime

from stoker.kube.pods import GATE, Condition, Pod
from stoker_operator.warming.progress import Progress

WARMING, WARM, DEADLINE_EXCEEDED = "Warming", "Warm", "DeadlineExceeded"


def is_open(pod: Pod, restarts: int) -> bool:
    """The condition outlives a container, so its message says which one it is about."""
    if not (gate := pod.condition(GATE)) or gate.status != "True":
        return False
    about = re.match(r"restart (\d+):", gate.message)
    return int(about[1] if about else 0) == restarts


def next_gate(
    pod: Pod, restarts: int, progress: Progress, seconds: float, now: float
) -> Condition | None:
    """The condition to write, if any. Once open, a gate stays open until the engine restarts."""
    if not pod.has_gate or pod.is_leaving or is_open(pod, restarts):
        return None
    waited = max(now - (progress.up_since or now), pod.containers_ready_for(now))
    if progress.is_finished:
        reason, message = DEADLINE_EXCEEDED if progress.ran_out_of_time else WARM, progress.summary
    elif waited > seconds:
        reason, message = (
            DEADLINE_EXCEEDED,
            f"serving cold: {progress.problem or 'warming did not end'}",
        )
    else:
        reason, message = WARMING, progress.problem or "waiting for warming"
    status, message = str(reason != WARMING), f"restart {restarts}: {message}"
    current = pod.condition(GATE)
    if current and (current.status, current.message) == (status, message):
        return None
    return Condition(GATE, status, reason, message, datetime.fromtimestamp(int(now), UTC))
