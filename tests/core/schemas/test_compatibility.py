import copy
import random

import pytest
from pydantic import create_model

from stoker.schemas import SchemaError, check
from stoker.schemas.tree import walk
from tests.core.schemas.models import FILTER, INTEGER, STRING, closed
from tests.core.schemas.test_show import DRAFT_4, accepts

NUMBER = {"type": "number"}


def tagged(**kinds):
    return {"oneOf": [closed(kind={"const": name}, value=value) for name, value in kinds.items()]}


def tree(value):
    return closed(value=value, children={"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("narrow", "wide", "path"),
    [
        (INTEGER, NUMBER, "#/type"),
        ({"enum": ["a"]}, {"enum": ["a", "b"]}, "#/enum"),
        ({"enum": ["ab"]}, {"pattern": "^a"}, "#/enum"),
        (STRING | {"maxLength": 3}, STRING | {"maxLength": 5}, "#/maxLength"),
        (STRING, {"anyOf": [STRING, {"type": "null"}]}, "#/type"),
        (closed(a=INTEGER), closed(a=INTEGER) | {"required": []}, "#/required"),
        (closed(a=INTEGER), closed(a=INTEGER, b=STRING) | {"required": ["a"]}, "#/properties/b"),
        (
            closed(a=INTEGER),
            closed(a=INTEGER) | {"additionalProperties": True},
            "#/additionalProperties",
        ),
        ({"properties": {"a": INTEGER}}, {"properties": {}}, "#/properties/a/type"),
        (tree(INTEGER), tree(NUMBER), "#/properties/value/type"),
        (
            tagged(a=INTEGER, b=STRING),
            tagged(a=NUMBER, b=STRING),
            "#/oneOf/0/properties/value/type",
        ),
        (tagged(a=INTEGER), tagged(a=INTEGER, b=STRING), "#/oneOf"),
        (FILTER, {"anyOf": [*FILTER["anyOf"], closed(n=INTEGER)]}, "#/anyOf"),
        ({"type": "array", "uniqueItems": True}, {"type": "array"}, "#/uniqueItems"),
        (STRING | {"format": "date"}, STRING, "#/format"),
        (INTEGER | {"$schema": DRAFT_4}, INTEGER, "#/$schema"),
    ],
)
def test_widening_is_backward_compatible_and_narrowing_names_its_path(narrow, wide, path):
    assert check(narrow, wide) is None and check(wide, narrow, "forward") is None
    assert check(wide, narrow, "none") is None
    assert check(wide, narrow) == check(wide, narrow, "full")
    assert check(narrow, wide, "full").path == check(wide, narrow).path
    assert check(wide, narrow).path == path


def test_an_optional_field_in_an_open_object_is_refused_with_the_reason_and_the_remedy():
    old = create_model("Order", id=(int, ...)).model_json_schema()
    new = create_model("Order", id=(int, ...), note=(str | None, None)).model_json_schema()
    path, reason = check(old, new)
    assert path.startswith("#/properties/note")
    assert "old schema allows any value for 'note'" in reason and 'extra="forbid"' in reason
    strict = {"additionalProperties": False}
    assert check(old | strict, new | strict) is None


def test_reordering_renaming_a_definition_and_rewording_change_nothing():
    old = closed(a={"$ref": "#/$defs/x"}, b=STRING) | {"$defs": {"x": {"not": INTEGER}}}
    new = closed(b=STRING, a={"$ref": "#/$defs/y"}) | {
        "$defs": {"y": {"not": INTEGER | {"title": "t"}}}
    }
    assert check(old, new, "full") is None


SCALARS = [None, True, 0, 1, 1.0, 2, 2.5, 4, "", "a", "ab", "bbb"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_keyword(chance, depth):
    def sub():
        return random_schema(chance, depth - 1)

    def below():
        return {"$ref": "#"} if chance.random() < 0.15 else sub()

    small, some = chance.randrange(3), chance.sample
    plain = {
        "type": lambda: some(TYPES, small + 1),
        "enum": lambda: some([None, True, 0, 1, 2.5, "a", "ab", [], {"a": 1}], small + 1),
        "const": lambda: chance.choice(SCALARS),
        "pattern": lambda: chance.choice(["^a", "b", "^a*$"]),
        "required": lambda: some(["a", "b", "ab"], small),
        "uniqueItems": lambda: bool(small),
        "multipleOf": lambda: small + 1,
        "dependentRequired": lambda: {"a": ["b"]},
    } | dict.fromkeys(
        [
            "minimum",
            "exclusiveMaximum",
            "maxLength",
            "minItems",
            "maxItems",
            "maxProperties",
            "minContains",
        ],
        lambda: small,
    )
    nested = {
        "properties": lambda: {name: below() for name in some(["a", "b", "ab"], small + 1)},
        "patternProperties": lambda: {chance.choice(["^a", "b$"]): below()},
        "prefixItems": lambda: [below() for _ in range(small + 1)],
        **dict.fromkeys(["additionalProperties", "items", "contains", "propertyNames"], below),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems", "not", "if", "then"], sub),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: [sub(), sub()]),
    }
    keyword, make = chance.choice(
        [*(nested if depth > 0 and chance.random() < 0.6 else plain).items()]
    )
    return {keyword: make()}


def random_schema(chance, depth):
    if depth < 2 and chance.random() < 0.15:
        return chance.random() < 0.5
    return {
        k: v for _ in range(chance.randint(1, 3)) for k, v in random_keyword(chance, depth).items()
    }


def mutated(chance, schema):
    schema = copy.deepcopy(schema)
    node, _ = chance.choice(list(walk(schema)))
    if chance.random() < 0.6:
        del node[chance.choice(list(node))]
    if chance.random() < 0.6:
        node |= random_keyword(chance, 1)
    return schema


def random_value(chance, depth=2):
    kind = chance.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 2:
        return {
            name: random_value(chance, depth - 1)
            for name in chance.sample(["a", "b", "ab", "c"], chance.randrange(4))
        }
    return chance.choice(SCALARS)


@pytest.mark.parametrize("pairs", [300, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.slow
def test_no_value_disproves_a_pair_that_is_called_compatible(pairs):
    chance = random.Random(0)
    values = SCALARS + [random_value(chance) for _ in range(80)]
    compatible = 0
    for _ in range(pairs):
        new = mutated(chance, old := random_schema(chance, 2))
        for narrow, wide in ((old, new), (new, old)):
            try:
                found = check(narrow, wide)
            except SchemaError:
                continue
            if found is None:
                compatible += 1
                lost = [
                    value for value in values if not accepts(wide, value) and accepts(narrow, value)
                ]
                assert lost == [], (narrow, wide)
    assert pairs / 2 < compatible < 1.5 * pairs
