"""Each term of the cost decides one case, and the other replica wins if its weight is zero."""

import pytest

from stoker.scheduling import scoring
from stoker.scheduling.replica import Replica
from stoker.scheduling.scoring import Candidate, Estimates, Work, cost, pick
from stoker.scheduling.speeds import Rates


def on(name, queued=0, slowness=1.0, **candidate):
    return Candidate(Replica(name, 1, 1, queued_tokens=queued, slowness=slowness), **candidate)


def winner(candidates, prompt=1000, answer=0, **estimates):
    by_cached = sorted(candidates, key=lambda each: -each.cached)
    work = Work(prompt, answer, by_cached[0].cached, Estimates(**estimates))
    return pick(work, [(each.cached, [each]) for each in by_cached]).replica.name


CASES = {
    "STALL_WEIGHT": ([on("other", running=10), on("best", queued=500)], {}),
    "DECODE_WEIGHT": ([on("other", running=10), on("best", queued=2000)], {"answer": 500}),
    "OFF_HOME_WEIGHT": ([on("other", is_home=False), on("best", queued=50)], {}),
    "OFF_HOME_EXTERNAL_WEIGHT": (
        [on("other", is_home=False), on("best", queued=3000)],
        {"external_share": 0.5},
    ),
    "DUPLICATE_WEIGHT": ([on("other"), on("best", queued=5000, cached=900)], {}),
    "EVICTION_WEIGHT": ([on("other", pressure=1), on("best", queued=1000)], {"reuse": 0.5}),
    "THRASHING_WEIGHT": ([on("other", cached=1000, pressure=4), on("best")], {"reuse": 0.9}),
    "LOAD_WEIGHT": ([on("other", cached=900, off_gpu=900), on("best", 100, cached=900)], {}),
}


@pytest.mark.parametrize("weight", [name for name in vars(scoring) if name.endswith("_WEIGHT")])
def test_each_weight_decides_a_case(weight, monkeypatch):
    candidates, request = CASES[weight]
    assert winner(candidates, **request) == "best"
    monkeypatch.setattr(scoring, weight, 0)
    assert winner(candidates, **request) == "other"


def test_the_terms_have_the_values_of_the_manuals_formula():
    work = Work(1000, 100, 600, Estimates(Rates(10_000, 0.001, 0.02), 0.2, 0.5))
    at = on("a", 300, 2, cached=400, is_home=False, running=5, max_running=4, pressure=2)
    terms = {term.__name__: term(work, at) for term in scoring.TERMS}
    expected = {
        "queueing": 600, "prefill": 2100, "off_home": 4410, "decode": 3000, "slot_wait": 24_000,
        "duplicate": 2000, "eviction": 2400, "thrashing": 600,
    }  # fmt: skip
    assert {name: terms[name] for name in expected} == pytest.approx(expected)
    assert cost(work, at) == pytest.approx(sum(terms.values()))


def test_a_replica_costs_a_wait_only_once_its_last_slot_is_taken():
    assert winner([on("a", running=4, max_running=5), on("b", running=4)], answer=100) == "a"
    assert winner([on("a", running=4, max_running=4), on("b", running=4)], answer=100) == "b"


def test_replicas_that_hold_too_little_to_win_are_not_looked_at():
    unread = iter([on("cold")])
    pick(Work(1000, 0, 900, Estimates()), [(900, [on("warm", cached=900)]), (0, unread)])
    assert list(unread)
