"""When a readiness gate opens and closes."""

import pytest

from stoker_operator.pods.gates import next_gate
from stoker_operator.warming.progress import Progress
from tests.core.kube.pods import NOW, pod


@pytest.mark.parametrize(
    ("given", "progress", "expected"),
    [
        (pod(), Progress(NOW - 5), ("False", "Warming")),
        (pod(), Progress(NOW - 5, is_finished=True), ("True", "Warm")),
        (pod(up_for=0), Progress(NOW - 61), ("True", "DeadlineExceeded")),
        (pod(up_for=61), Progress(), ("True", "DeadlineExceeded")),
        (pod(up_for=0), Progress(), ("False", "Warming")),
        (pod(gate="restart 0: warm"), Progress(), None),
        (pod(gate="restart 0: warm", restarts=(0, 3)), Progress(), None),
        (pod(gate="restart 0: warm", restarts=(1, 0)), Progress(), ("False", "Warming")),
        (pod(gate="opened by hand"), Progress(), None),
        (pod(gates=()), Progress(is_finished=True), None),
    ],
)
def test_a_gate_follows_the_engines_container_and_has_a_deadline(given, progress, expected):
    gate = next_gate(given, given.restarts(1), progress, 60, NOW)
    assert (gate and (gate.status, gate.reason)) == expected
