"""Which adapters go on which engines."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.adapters.records import Adapter, Withdrawal
from stoker_operator.adapters.plan import EngineState, plan_adapters


def adapters(names, **options):
    return [Adapter(name, "smol", f"/{name}", **options) for name in names]


def engines(*holdings, slots=2):
    """Each is a string with a letter for each adapter."""
    return [
        EngineState(str(number), slots, {name: f"/{name}" for name in names})
        for number, names in enumerate(holdings)
    ]


def after(steps, fleet):
    """Fails if an engine would ever have to evict, or would refuse a step."""
    loaded = {engine.name: dict(engine.loaded) for engine in fleet}
    slots = {engine.name: engine.slots for engine in fleet}
    for step in steps:
        held = loaded[step.engine]
        if step.loads:
            assert step.name not in held and len(held) < slots[step.engine]
            held[step.name] = step.path
        else:
            del held[step.name]
    return [replace(engine, loaded=loaded[engine.name]) for engine in fleet]


def copies(declared, fleet, traffic={}, retired=frozenset()):  # noqa: B006
    for _ in range(3):  # a copy that one round makes lets the next free a slot
        fleet = after(plan_adapters(declared, fleet, traffic, retired), fleet)
    return Counter(name for engine in fleet for name in engine.loaded)


@pytest.mark.parametrize(
    ("names", "holdings", "traffic", "expected"),
    [
        pytest.param("ab", ["", "", ""], {}, "aaabbb", id="with room, all go everywhere"),
        pytest.param("abcd", ["", "", ""], {"c": 9}, "abcccd", id="the busiest gets the rest"),
        pytest.param("abcd", ["ab", "ac", "ad"], {"d": 9}, "abcddd", id="copies follow traffic"),
        pytest.param("abc", ["ab", "ac"], {"a": 2, "b": 3}, "aabc", id="but not a small change"),
        pytest.param("abc", ["ab", "ac"], {"b": 0.05}, "aabc", id="nor a trickle"),
        pytest.param("abc", ["ab", "ab"], {"a": 9, "b": 1}, "aabc", id="a new one gets a slot"),
        pytest.param("abc", ["ab"], {"c": 9}, "ab", id="an only copy stays"),
        pytest.param("a", ["xy", "x"], {"a": 9}, "axxy", id="those loaded by hand stay"),
    ],
)
def test_slots_go_where_they_are_worth_most(names, holdings, traffic, expected):
    assert copies(adapters(names), engines(*holdings), traffic) == Counter(expected)


def test_the_limits_hold_whatever_the_traffic():
    declared = [*adapters("a", max_replicas=1), *adapters("b", min_replicas=3), *adapters("c")]
    assert copies(declared, engines("ac", "ac", "ac"), {"a": 9, "c": 9}) == Counter("abbbcc")


def test_two_busy_adapters_are_kept_apart():
    fleet = engines("", "")
    placed = after(plan_adapters(adapters("abcd"), fleet, {"a": 9, "c": 8}), fleet)
    assert [len(engine.loaded.keys() & {"a", "c"}) for engine in placed] == [1, 1]


def test_adapters_declared_one_by_one_leave_each_engine_a_slot_for_a_busy_one():
    names, fleet = "abcdefghi", engines("", "", "", "", slots=3)
    for count in range(1, len(names) + 1):
        fleet = after(plan_adapters(adapters(names[:count]), fleet, {}), fleet)
    assert copies(adapters(names), fleet, {"i": 9})["i"] == 4


def test_a_retired_adapter_goes_unless_its_name_was_loaded_from_elsewhere():
    retired = {Withdrawal("a", "/a"), Withdrawal("b", "/old")}
    assert copies([], engines("ab", "a"), retired=retired) == Counter("b")


def test_a_declared_name_with_other_weights_is_replaced():
    steps = plan_adapters(adapters("a"), [EngineState("0", 2, {"a": "/old"})], {})
    assert [(step.loads, step.path) for step in steps] == [(False, "/old"), (True, "/a")]


@pytest.mark.parametrize("state", [{"is_gated": True}, {"is_busy": True}])
def test_a_copy_that_does_not_serve_yet_frees_no_slot_elsewhere(state):
    serving, other = engines("ab", "ab")
    steps = plan_adapters(adapters("abc"), [serving, replace(other, refused={"c"}, **state)], {})
    assert steps == []


def test_an_engine_that_is_busy_or_has_refused_is_passed_over():
    busy, refusing, willing = engines("", "", "")
    fleet = [replace(busy, is_busy=True), replace(refusing, refused={"a"}), willing]
    assert [step.engine for step in plan_adapters(adapters("a"), fleet, {})] == ["2"]


@given(
    st.lists(st.sets(st.sampled_from("abcdefg"), max_size=3), min_size=1, max_size=5),
    st.dictionaries(st.sampled_from("abcdefg"), st.floats(0, 50)),
)
def test_plans_keep_every_adapter_served_and_come_to_rest(holdings, traffic):
    fleet, declared = engines(*holdings, slots=3), adapters("abcdefg")
    for _ in range(10):
        steps = plan_adapters(declared, fleet, traffic)
        unloaded = after([step for step in steps if not step.loads], fleet)
        assert {n for e in unloaded for n in e.loaded} == {n for e in fleet for n in e.loaded}
        fleet = after(steps, fleet)
    assert steps == []
    assert len({name for engine in fleet for name in engine.loaded}) == min(7, 3 * len(fleet))
