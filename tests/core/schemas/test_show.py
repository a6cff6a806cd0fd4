import json
import re
import subprocess

import jsonschema
import pytest
from referencing import Registry

from stoker.runtime.files import read_jsonl
from stoker.schemas import SchemaError, check, lint, show
from tests.core.schemas.models import FILTER, INTEGER, STRING, Invoice, closed, doubling

DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def accepts(schema, value):
    """By another library than the one that Stoker uses."""
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=Registry()).is_valid(value)


def assert_same_verdicts(schema, cases):
    for inline in (False, True):
        text, relaxations = show(schema, inline)
        is_draft_4 = relaxations.pop("#/$schema", None)
        for value, valid in cases:
            verdict = accepts(json.loads(text), value)
            is_excused = relaxations or (is_draft_4 and re.search(r"\d\.0\b", json.dumps(value)))
            assert verdict == valid or (verdict and is_excused), (schema, value)


def test_a_plain_schema_is_spelled_as_the_engine_spells_it():
    schema = Invoice.model_json_schema()
    assert show(schema) == (json.dumps(schema), {})


def test_properties_named_like_keywords_are_kept_and_not_linted():
    names = [
        "why",
        "title",
        "type",
        "strict",
        "not",
        "$ref",
        "id",
        "definitions",
        "uniqueItems",
        "answer",
    ]
    schema = closed(**{name: {"type": "boolean"} for name in names})
    assert show(schema, inline=True) == (json.dumps(schema), {})
    assert lint(schema) == []


def test_old_drafts_keep_their_meaning():
    bounded = {"type": "number", "minimum": 1, "exclusiveMinimum": True, "const": 9}
    schema = {
        "$schema": DRAFT_4,
        "items": [{"$ref": "#/definitions/a~1b", "type": "string"}, {"$ref": "#/items/0"}],
        "additionalItems": False,
        "definitions": {"a/b": bounded},
    }
    assert show(schema).relaxations == {}
    assert_same_verdicts(
        schema, [([2, 3], True), ([1], False), ([2, 1], False), ([2, 3, 4], False)]
    )


@pytest.mark.parametrize(
    ("schema", "paths"),
    [
        ({"type": "array", "uniqueItems": True}, ["#/uniqueItems"]),
        ({"pattern": "^a+$", "maxLength": 3}, ["#/maxLength"]),
        ({"pattern": r"\bword", "maxLength": 3}, ["#/pattern"]),
        ({"format": "phone"}, ["#/format"]),
        ({"properties": {"a": False}}, ["#/properties/a"]),
        (
            {"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]},
            ["#/oneOf/0/multipleOf", "#/oneOf/1/multipleOf", "#/oneOf"],
        ),
    ],
)
def test_what_the_engine_refuses_is_left_out_and_reported(schema, paths):
    assert list(show(schema).relaxations) == paths
    assert [finding.path for finding in lint(schema) if finding.rule == "relaxed"] == paths
    assert_same_verdicts(
        schema, [(value, accepts(schema, value)) for value in (2, 6, "aaaa", [1, 1], {"a": 1})]
    )


def test_inlining_leaves_recursion_and_does_not_blow_up():
    assert "$ref" not in show(Invoice.model_json_schema(), inline=True).text
    assert json.loads(show(FILTER, inline=True).text) == FILTER
    assert len(show(doubling(16), inline=True).text) < 10 * len(show(doubling(16)).text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "go round"),
        (
            {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"allOf": [{"$ref": "#"}]}}},
            "go round",
        ),
        ({"patternProperties": {"": INTEGER}}, "empty pattern"),
        (doubling(30), "expands to more than"),
        ({"$ref": "http://127.0.0.1:1/a.json"}, "nothing is fetched"),
        ({"$ref": "file:///a.json"}, "nothing is fetched"),
        ({"$ref": "#/x", "x": [1]}, "not a schema"),
        ({"type": "text"}, "#/type"),
        ({"pattern": "("}, "regex"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "not a draft"),
        ([], "JSON object"),
        (False, "accepts no value"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_with_the_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        show(schema)


@pytest.mark.parametrize(
    ("schema", "rule", "path"),
    [
        ({"enum": ["cat", "dog"]}, "tight-enum", "#"),
        ({"items": STRING}, "unbounded-string", "#/items"),
        ({"type": "array"}, "unbounded-array", "#"),
        (closed(age=INTEGER), "forced-value", "#/properties/age"),
        (
            closed(answer={"type": "boolean"}, reasoning={"const": "a"}),
            "answer-first",
            "#/properties/answer",
        ),
        (
            {"items": {"items": {"items": {"items": {"items": {"items": {}}}}}}},
            "deep",
            "#" + "/items" * 6,
        ),
        ({"allOf": [INTEGER, INTEGER]}, "unenforced", "#/allOf"),
        ({"minimum": 3}, "unenforced", "#/minimum"),
        ({"type": "string", "pattern": "^(a{1,20}b){1,20}$"}, "slow-pattern", "#"),
        (STRING | {"maxLength": 30}, "no-escapes", "#/maxLength"),
        (STRING | {"pattern": "^.+$"}, "no-escapes", "#/pattern"),
        (STRING | {"pattern": '^"a"$'}, "unwritable", "#/pattern"),
        (STRING | {"pattern": "^c*cc[ab]$"}, "rough-pattern", "#/pattern"),
        ({"type": "number", "maximum": 1}, "few-decimals", "#/maximum"),
        (STRING | {"format": "date"}, "rough-format", "#"),
        ({"type": "object", "properties": {}}, "undeclared", "#"),
        ({"type": "integer", "Maximum": 3}, "misspelled", "#/Maximum"),
        ({"$defs": {"a": INTEGER}}, "accepts-anything", "#"),
        ({"name": STRING}, "accepts-anything", "#"),
    ],
)
def test_each_finding_has_a_path_and_a_remedy(schema, rule, path):
    (finding,) = lint(schema)
    assert (finding.rule, finding.path) == (rule, path) and finding.remedy


@pytest.mark.parametrize(
    ("pattern", "sent"),
    [
        ("^https://", r"^https://[\s\S]*"),
        (r"\S", r"[\s\S]*\S[\s\S]*"),
        ("^a$|b$", r"^a$|[\s\S]*b$"),
        ("(^a$)|(^$)", "(^a$)|(^$)"),
        ("^a.*", "^a.*"),
        (r"^a\$", r"^a\$[\s\S]*"),
    ],
)
def test_a_pattern_is_padded_where_it_has_no_anchor(pattern, sent):
    schema = STRING | {"pattern": pattern}
    assert show(schema) == (json.dumps(STRING | {"pattern": sent}), {})
    assert ("unanchored" in [finding.rule for finding in lint(schema)]) == (sent != pattern)


@pytest.mark.parametrize(
    ("wrapped", "member"),
    [
        ({"name": "a", "strict": True, "schema": INTEGER}, "schema"),
        ({"type": "json_schema", "json_schema": {"schema": INTEGER}}, "json_schema.schema"),
        ({"type": "function", "function": {"parameters": INTEGER}}, "function.parameters"),
        ({"name": "a", "description": "b", "parameters": INTEGER}, "parameters"),
        ({"name": "a", "input_schema": INTEGER}, "input_schema"),
        ({"format": {"type": "json_schema", "schema": INTEGER}}, "format.schema"),
    ],
)
def test_a_wrapper_is_refused_with_the_place_of_its_schema(wrapped, member):
    for use in (show, lint, lambda schema: check(INTEGER, schema)):
        with pytest.raises(SchemaError, match=f"under `{member}`"):
            use(wrapped)
    assert show(wrapped | {"type": "integer", "format": "a"}).text


def test_a_careful_schema_has_no_finding():
    assert (
        lint(
            closed(
                kind={"enum": ["cat", "other"]},
                age={"type": ["integer", "null"]},
                next={"$ref": "#"},
            )
        )
        == []
    )


def test_the_standards_own_cases_keep_their_verdicts(corpus):
    groups = [
        g
        for file in (corpus / "schemas/draft2020-12").iterdir()
        for g in json.loads(file.read_text())
    ]
    refused = []
    for group in groups:
        try:
            assert_same_verdicts(
                group["schema"], [(case["data"], case["valid"]) for case in group["tests"]]
            )
        except SchemaError as error:
            refused.append(str(error))
    assert all("nothing is fetched" in reason for reason in refused), refused
    assert len(groups) - len(refused) >= 55


@pytest.fixture(scope="module")
def real_schemas(corpus):
    return [row for _, row in read_jsonl(corpus / "schemas/jsonschemabench.jsonl.gz")]


def reworded(value):
    if isinstance(value, dict):
        is_annotation = isinstance(value.get("description"), str) and "type" in value
        changed = {k: v if k in ("enum", "const") else reworded(v) for k, v in value.items()}
        return changed | ({"description": "other words"} if is_annotation else {})
    return [reworded(item) for item in value] if isinstance(value, list) else value


@pytest.mark.slow
def test_real_schemas_keep_their_verdicts_and_may_be_reworded(real_schemas):
    usable = 0
    for row in real_schemas:
        schema = row["schema"]
        try:
            lint(schema)
        except SchemaError:
            continue
        usable += 1
        cases = [(case["data"], case["valid"]) for case in row["tests"]]
        # The labels count formats, which this validator does not; the original decides those.
        assert_same_verdicts(
            schema, [(value, valid or accepts(schema, value)) for value, valid in cases]
        )
        assert check(schema, reworded(schema), "full") is None, row["id"]
    assert usable >= 285


COMPILE_EACH = """
import sys, json, xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema
for line in sys.stdin:
    try:
        validate_xgrammar_json_schema(json.loads(line))
        xgrammar.Grammar.from_json_schema(line)
    except Exception as error:
        print("refused:", ascii(str(error))[-150:])
"""


@pytest.mark.engine
def test_the_engines_compiler_takes_what_show_gives(real_schemas, engine_dir):
    texts = []
    for row in real_schemas:
        try:
            texts.append(show(row["schema"]).text)
        except SchemaError:
            continue
    command = [engine_dir / "bin/python", "-c", COMPILE_EACH]
    said = subprocess.run(
        command, input="\n".join(texts), capture_output=True, text=True, check=True
    )
    refusals = [line for line in said.stdout.splitlines() if line.startswith("refused:")]
    assert len(texts) - len(refusals) >= 285, refusals
    print(len(texts), *refusals, sep="\n")
