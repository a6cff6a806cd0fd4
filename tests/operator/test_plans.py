"""The operator's and discovery's decisions, which are pure."""

import json
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from stoker.kube.pods import GATE, admitted, read_pod
from stoker.prompts.blocks import Partition, pack
from stoker.registry.records import FORMAT, Record, Version, merged
from stoker.registry.service import Registry
from stoker.scheduling.placer import Placer
from stoker.schemas.modes import Kind, Mode
from stoker.schemas.text import digest_of
from stoker_operator.pods.gates import next_gate
from stoker_operator.registry.claims import Claims
from stoker_operator.registry.plan import Claim, plan_registry
from stoker_operator.resource import Selector
from stoker_operator.warming.items import Budget, Prefix, choose_prefixes, declared_in, key_of
from stoker_operator.warming.progress import Progress

KEY, OURS = "schemas/invoice", "team/billing"
NOW = 1000


def version(number, text, state="active"):
    return Version(number, Kind.JSON, digest_of(text), text, state=state)


def record(*versions, owner=OURS):
    return Record(FORMAT, 1, versions=versions, owner=owner)


def claim(*versions, owner=OURS, stored=()):
    digests = {v.version: v.digest for v in stored}
    return Claim(KEY, owner, Mode.BACKWARD, {v.version: v for v in versions}, digests)


def planned(claims, held=None, breaks=()):
    objections = {}
    while (plan := plan_registry(claims, {KEY: held} if held else {}, "team", objections)).unjudged:
        objections |= {s: "breaks" if s.new.text in breaks else None for s in plan.unjudged}
    result = plan.records.get(KEY, held)
    texts = [(v.version, v.text, v.state) for v in result.versions] if result else []
    return texts, result and result.owner, [p for some in plan.problems.values() for p in some]


A, B, C = version(1, "a"), version(2, "b"), version(3, "c")


def test_an_incompatible_version_is_left_out_and_the_next_goes_in():
    texts, _, problems = planned([claim(A, B, C)], breaks="b")
    assert (texts, problems) == ([(1, "a", "active"), (3, "c", "active")], [f"{KEY}@2: breaks"])


@pytest.mark.parametrize("held", [record(A), None], ids=["stored", "wiped"])
def test_an_edited_version_is_refused(held):
    texts, _, (problem,) = planned([claim(version(1, "edited"), stored=[A])], held)
    assert "a version never changes" in problem
    assert "edited" not in str(texts)


@pytest.mark.parametrize(
    "drifted", [version(1, "x"), replace(A, text="x"), replace(A, state="deprecated")]
)
def test_drift_is_repaired(drifted):
    assert planned([claim(A, stored=[A])], record(drifted)) == ([(1, "a", "active")], OURS, [])


def test_what_was_stored_comes_back_after_a_wipe_without_being_judged_again():
    assert planned([claim(A, B, stored=[A, B])], breaks="b")[2] == []


def test_latest_follows_a_rollback_and_the_roll_forward():
    texts, _, _ = planned([claim(A, stored=[A])], record(A, B))
    assert texts == [(1, "a", "active"), (2, "b", "deprecated")]
    rolled_back = record(A, replace(B, state="deprecated"))
    assert planned([claim(A, B, stored=[A])], rolled_back)[0][1] == (2, "b", "active")
    assert merged(replace(record(A, B), revision=2), rolled_back).versions == (A, B)


def test_a_broken_entry_leaves_its_stored_version_alone():
    broken = Claim(KEY, OURS, Mode.BACKWARD, {1: "no such ConfigMap"}, {1: A.digest})
    assert planned([broken], record(A))[0] == [(1, "a", "active")]


def test_a_number_is_not_used_again_or_slipped_in():
    tombstone = replace(B, text="", state="deleted")
    _, _, problems = planned([claim(A, B, C)], record(tombstone, C))
    assert problems == [
        f"{KEY}@1: a new version must be above 3",
        f"{KEY}@2: it has been deleted, and a number is never used again",
    ]


def test_a_name_clash_is_reported_and_never_overwrites():
    theirs = claim(version(1, "theirs"), owner="team/other")
    clash = [(1, "a", "active")], OURS, [f"{KEY} belongs to {OURS}"]
    assert planned([claim(A), theirs]) == planned([theirs, claim(A)], record(A)) == clash
    for declared in (theirs, claim(B)):
        texts, owner, (problem,) = planned([declared], record(A, owner=None))
        assert (texts, owner) == ([(1, "a", "active")], None)
        assert "registered already" in problem


def test_a_name_is_taken_over_when_it_is_declared_as_it_is_and_freed_when_it_is_not_declared():
    assert planned([claim(A, B)], record(A, owner=None))[1:] == (OURS, [])
    assert planned([], record(A)) == ([(1, "a", "deprecated")], None, [])
    assert planned([], record(A, owner="elsewhere/billing"))[1] == "elsewhere/billing"


def pod(name="a", ready=False, up_for=1, gate=None, gates=(GATE,), restarts=(0, 0), **metadata):
    since = datetime.fromtimestamp(NOW - (up_for or 0), UTC).isoformat()
    conditions = [
        {"type": "Ready", "status": str(ready), "lastTransitionTime": None},
        {"type": "ContainersReady", "status": str(bool(up_for)), "lastTransitionTime": since},
        *([{"type": GATE, "status": "True", "message": gate}] if gate else []),
    ]
    containers = [{"name": "engine", "ports": [{"containerPort": 1}]}, {"name": "sidecar"}]
    statuses = [
        {"name": c["name"], "restartCount": n} for c, n in zip(containers, restarts, strict=True)
    ]
    return read_pod(json.dumps({
        "metadata": {"name": name} | metadata,
        "spec": {"containers": containers, "readinessGates": [{"conditionType": g} for g in gates]},
        "status": {"conditions": conditions, "containerStatuses": statuses},
    }))  # fmt: skip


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
    assert admitted([pod(ready=True), other], {"a": "m", "b": model}, NOW, 60) == set(expected)


def test_a_gated_pod_whose_model_is_not_known_yet_waits_while_others_serve():
    assert admitted([pod(ready=True), pod("b")], {"a": "m"}, NOW, 60) == {"a"}


def test_a_prefix_is_another_item_under_another_salt():
    tokens = pack([1] * 100)
    prefixes = (Prefix("", tokens, None, Partition(salt=salt)) for salt in "ab")
    assert len({prefix.by_ids().digest for prefix in prefixes}) == 2


def test_a_stored_prefix_that_cannot_be_read_is_left_out():
    broken = record(Version(1, Kind.PREFIX, "", "not JSON"))
    assert declared_in([("prefixes/a", broken)], Budget(1, 1)).prefixes == []


async def test_a_refused_prefix_is_not_quoted_and_aliases_count_towards_its_size(tmp_path):
    registry = Registry.open(None, str(tmp_path), max_bytes=1000)
    screen = Claims(registry)._screen
    assert "secret" not in await screen(Kind.PREFIX, "{messages: [{role: user}], secret: 1}")
    assert "secret" not in await screen(Kind.PREFIX, "messages: [{role: user}]\nsecret: 1")
    multiplied = f"messages: [&a {{role: user, content: {'x' * 200}}}{', *a' * 9}]"
    assert await screen(Kind.PREFIX, multiplied) == "the limit is 1000 bytes"
    await registry.close()


def test_a_ready_pod_that_does_not_answer_holds_no_gated_one_back():
    assert admitted([pod(ready=True), pod("b")], {"b": "m"}, NOW, 60) == {"a", "b"}


@pytest.mark.parametrize(
    ("given", "progress", "expected"),
    [
        (pod(), Progress(NOW - 5), ("False", "Warming")),
        (pod(), Progress(NOW - 5, is_settled=True), ("True", "Warm")),
        (pod(up_for=0), Progress(NOW - 61), ("True", "DeadlineExceeded")),
        (pod(up_for=61), Progress(), ("True", "DeadlineExceeded")),
        (pod(up_for=0), Progress(), ("False", "Warming")),
        (pod(gate="restart 0: warm"), Progress(), None),
        (pod(gate="restart 0: warm", restarts=(0, 3)), Progress(), None),
        (pod(gate="restart 0: warm", restarts=(1, 0)), Progress(), ("False", "Warming")),
        (pod(gate="opened by hand"), Progress(), None),
        (pod(gates=()), Progress(is_settled=True), None),
    ],
)
def test_a_gate_follows_the_engines_container_and_has_a_deadline(given, progress, expected):
    gate = next_gate(given, given.restarts(1), progress, 60, NOW)
    assert (gate and (gate.status, gate.reason)) == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [("In", "a"), ("NotIn", "b-"), ("Exists", "ab"), ("DoesNotExist", "-")],
)
def test_selectors_mean_what_they_do_in_kubernetes(operator, expected):
    selector = Selector(match_expressions=[{"key": "k", "operator": operator, "values": ["a"]}])
    matched = [v for v in "ab-" if selector.matches({} if v == "-" else {"k": v})]
    assert "".join(matched) == expected


def test_a_replica_is_given_the_learned_prefixes_that_the_router_will_send_it():
    names = [f"pool-{number}" for number in range(5)]
    learned = []
    for number in range(40):
        tokens = pack([number] * 200)
        learned.append(Prefix(str(number), tokens, key_of(tokens, "m", Partition())))
    for prefix in learned:
        placer = Placer()
        for name in names:
            placer.add(name, 10_000)
        homes = [n for n in names if prefix in choose_prefixes([], learned, n, names, 10_000)]
        assert homes == [placer.place(prefix.key, 0).replica.name]
