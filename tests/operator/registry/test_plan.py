"""What the registry should hold, given the resources."""

import pytest
from msgspec.structs import replace

from stoker.registry.records import FORMAT, Record, Version, merged
from stoker.schemas.modes import Kind, Mode
from stoker.schemas.text import digest_of
from stoker_operator.registry.plan import Declaration, plan_registry

KEY, OURS = "schemas/invoice", "team/billing"


def version(number, text, state="active"):
    return Version(number, Kind.JSON, digest_of(text), text, state=state)


def record(*versions, owner=OURS):
    return Record(FORMAT, 1, versions=versions, owner=owner)


def declaration(*versions, owner=OURS, stored=()):
    digests = {v.version: v.digest for v in stored}
    return Declaration(KEY, owner, Mode.BACKWARD, {v.version: v for v in versions}, digests)


def planned(declarations, held=None, breaks=()):
    incompatibilities = {}
    while (
        plan := plan_registry(declarations, {KEY: held} if held else {}, "team", incompatibilities)
    ).unchecked:
        incompatibilities |= {s: "breaks" if s.new.text in breaks else None for s in plan.unchecked}
    result = plan.records.get(KEY, held)
    texts = [(v.version, v.text, v.state) for v in result.versions] if result else []
    return texts, result and result.owner, [p for some in plan.problems.values() for p in some]


A, B, C = version(1, "a"), version(2, "b"), version(3, "c")


def test_an_incompatible_version_is_left_out_and_the_next_goes_in():
    texts, _, problems = planned([declaration(A, B, C)], breaks="b")
    assert (texts, problems) == ([(1, "a", "active"), (3, "c", "active")], [f"{KEY}@2: breaks"])


@pytest.mark.parametrize("held", [record(A), None], ids=["stored", "wiped"])
def test_an_edited_version_is_refused(held):
    texts, _, (problem,) = planned([declaration(version(1, "edited"), stored=[A])], held)
    assert "a version never changes" in problem
    assert "edited" not in str(texts)


@pytest.mark.parametrize(
    "drifted", [version(1, "x"), replace(A, text="x"), replace(A, state="deprecated")]
)
def test_drift_is_repaired(drifted):
    assert planned([declaration(A, stored=[A])], record(drifted)) == (
        [(1, "a", "active")],
        OURS,
        [],
    )


def test_what_was_stored_comes_back_after_a_wipe_without_being_judged_again():
    assert planned([declaration(A, B, stored=[A, B])], breaks="b")[2] == []


def test_latest_follows_a_rollback_and_the_roll_forward():
    texts, _, _ = planned([declaration(A, stored=[A])], record(A, B))
    assert texts == [(1, "a", "active"), (2, "b", "deprecated")]
    rolled_back = record(A, replace(B, state="deprecated"))
    assert planned([declaration(A, B, stored=[A])], rolled_back)[0][1] == (2, "b", "active")
    assert merged(replace(record(A, B), revision=2), rolled_back).versions == (A, B)


def test_a_broken_entry_leaves_its_stored_version_alone():
    broken = Declaration(KEY, OURS, Mode.BACKWARD, {1: "no such ConfigMap"}, {1: A.digest})
    assert planned([broken], record(A))[0] == [(1, "a", "active")]


def test_a_number_is_not_used_again_or_slipped_in():
    tombstone = replace(B, text="", state="deleted")
    _, _, problems = planned([declaration(A, B, C)], record(tombstone, C))
    assert problems == [
        f"{KEY}@1: a new version must be above 3",
        f"{KEY}@2: it has been deleted, and a number is never used again",
    ]


def test_a_name_clash_is_reported_and_never_overwrites():
    theirs = declaration(version(1, "theirs"), owner="team/other")
    clash = [(1, "a", "active")], OURS, [f"{KEY} belongs to {OURS}"]
    assert (
        planned([declaration(A), theirs]) == planned([theirs, declaration(A)], record(A)) == clash
    )
    for declared in (theirs, declaration(B)):
        texts, owner, (problem,) = planned([declared], record(A, owner=None))
        assert (texts, owner) == ([(1, "a", "active")], None)
        assert "registered already" in problem


def test_a_name_is_taken_over_when_it_is_declared_as_it_is_and_freed_when_it_is_not_declared():
    assert planned([declaration(A, B)], record(A, owner=None))[1:] == (OURS, [])
    assert planned([], record(A)) == ([(1, "a", "deprecated")], None, [])
    assert planned([], record(A, owner="elsewhere/billing"))[1] == "elsewhere/billing"
