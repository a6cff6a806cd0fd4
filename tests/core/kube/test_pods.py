"""Which pods get traffic."""

import pytest

from stoker.kube.pods import GATE, routable_pods
from tests.core.kube.pods import NOW, pod


@pytest.mark.parametrize(
    ("other", "model", "expected"),
    [
        (pod("b"), "m", "a"),
        (pod("b", up_for=61), "m", "ab"),
        (pod("b"), "another", "ab"),
        (pod("b", up_for=0), "another", "a"),
        (pod("b", up_for=61, gates=(GATE, "theirs")), "another", "a"),
        (pod("b", ready=True, deletionTimestamp="now"), "another", "a"),
    ],
)
def test_a_gated_pod_is_admitted_only_when_overdue_or_alone(other, model, expected):
    assert routable_pods([pod(ready=True), other], {"a": "m", "b": model}, NOW, 60) == set(expected)


def test_a_gated_pod_whose_model_is_not_known_yet_waits_while_others_serve():
    assert routable_pods([pod(ready=True), pod("b")], {"a": "m"}, NOW, 60) == {"a"}


def test_a_ready_pod_that_does_not_answer_holds_no_gated_one_back():
    assert routable_pods([pod(ready=True), pod("b")], {"b": "m"}, NOW, 60) == {"a", "b"}


@pytest.mark.parametrize(
    ("up_for", "models", "expected"), [(29, {"a": "m"}, ""), (31, {"a": "m"}, "a"), (31, {}, "")]
)
def test_the_first_pod_of_a_model_whose_requests_can_wait_has_time_to_warm(
    up_for, models, expected
):
    assert routable_pods([pod(up_for=up_for)], models, NOW, 60, {"m": 30}) == set(expected)
