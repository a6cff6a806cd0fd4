"""Real xgrammar against a JSON Schema validator: wherever they disagree, lint must have said so.

The grammar writes random texts, which must be valid. Valid values, most of them small changes to
what it wrote, must be texts that it accepts.
"""

import json
import random
import re
import subprocess
from collections import Counter
from decimal import Decimal
from itertools import permutations
from pathlib import Path

import pytest

from stoker.runtime.files import read_jsonl
from stoker.schemas import SchemaError, lint, show
from stoker.schemas.normal import normalize
from stoker.schemas.text import check_document, parse
from stoker.schemas.tree import walk
from stoker.schemas.validation import validator
from tests.core.schemas.models import STRING
from tests.core.schemas.sampling import (
    VALUES,
    mutated,
    random_pattern,
    random_schema,
    single_levels,
)

pytestmark = pytest.mark.engine
TEXTS_WRITTEN = 12

#: The rules that announce each kind of disagreement, with the values that they may excuse.
EXCUSES = {
    "refuses the schema": {"unwritable": ""},
    "writes an invalid value": {
        "relaxed": "",
        "unenforced": "",
        "unwritable": "",
        "rough-format": '"',
        "rough-pattern": '"',
    },
    "cannot write a valid value": {
        "unenforced": "",
        "unwritable": "",
        "rough-format": '"',
        "no-escapes": r"\\",
        "few-decimals": r"\.\d{7}|\de[-+]|\d{16}",
        "undeclared": r'":|\[.+\]',
    },
}


@pytest.fixture(scope="module")
def xgrammar(engine_dir):
    command = [engine_dir / "bin/python", "-P", Path(__file__).with_name("xgrammar_child.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as child:

        def ask(schema_text, write=0, read=()):
            print(json.dumps([schema_text, write, list(read)]), file=child.stdin, flush=True)
            answers = (line for line in child.stdout if line.startswith("answer:"))
            return json.loads(next(answers, f"xgrammar crashed on {schema_text}")[7:])

        yield ask


def spellings(value):
    """The texts of a value. The engine fixes the order of properties and the form of numbers."""
    if isinstance(value, dict | list):
        is_map = isinstance(value, dict)
        members = [
            [json.dumps(key, ensure_ascii=False) + ":" + text for text in spellings(value[key])]
            if is_map
            else spellings(key)
            for key in value
        ]
        orders = permutations(members) if is_map and len(members) <= 3 else [members]
        texts = (",".join(m[way % len(m)] for m in order) for order in orders for way in range(3))
        return [f"{{{text}}}" if is_map else f"[{text}]" for text in dict.fromkeys(texts)]
    if isinstance(value, float):
        return [f"{Decimal(repr(value)).normalize():f}", f"{value:.17g}", repr(value)]
    return [json.dumps(value, ensure_ascii=False)]


def values_in(texts):
    """Each text with its value, as the typed endpoint reads it. Broken JSON has none."""
    for text in texts:
        try:
            value = json.loads(text, strict=False, object_pairs_hook=without_repeats)
            check_document(value)
        except SchemaError:
            continue  # 1e999, half a surrogate pair or a name twice, which any schema lets by
        except ValueError:
            yield text, []
        else:
            yield text, [value]


def without_repeats(pairs):
    parse("{" + ",".join(f"{json.dumps(name)}:0" for name, _ in pairs) + "}")
    return dict(pairs)


def with_implied_types(root):
    """The manual's rule: `properties` without a type means an object, and `items` an array."""
    root = json.loads(json.dumps(root))
    for node, _ in walk(root):
        if node.keys() & {"properties", "additionalProperties", "unevaluatedProperties"}:
            node.setdefault("type", "object")
        if node.keys() & {"items", "prefixItems", "unevaluatedItems"}:
            node.setdefault("type", "array")
    return root


def disagreements(xgrammar, schema, examples=()):
    """Each is its kind, and the text that shows it."""
    root, text = normalize(schema), show(schema).text
    is_valid = validator(root).is_valid
    is_valid_as_shown = validator(json.loads(text)).is_valid
    is_meant = validator(with_implied_types(json.loads(text))).is_valid
    answer = xgrammar(text, write=TEXTS_WRITTEN)
    if answer["refusal"]:
        yield "refuses the schema", answer["refusal"]
        return
    written = dict(values_in(answer["written"]))
    yield from (
        ("writes an invalid value", t) for t, v in written.items() if not any(map(is_valid, v))
    )
    # A padded pattern is seldom met by chance, so the schema as it was written adds its matches.
    more = dict(values_in(xgrammar(json.dumps(root), write=TEXTS_WRITTEN // 3)["written"]))
    seeds = [value for found in (written | more).values() for value in found]
    dice = random.Random(text)
    values = [*VALUES, *seeds, *(mutated(value, dice) for value in seeds * 3)]
    tried = [(value, spellings(value)) for value in [*values, *examples]]
    accepted = set(xgrammar(text, read={t for _, texts in tried for t in texts})["accepted"])
    for at, (value, texts) in enumerate(tried):
        shown = json.dumps(value, ensure_ascii=False)
        assert is_valid_as_shown(value) or not is_valid(value), (schema, value)
        if not is_valid(value) and accepted.intersection(texts):
            yield "writes an invalid value", shown
        # An example's properties are in no particular order.
        elif (
            at < len(values) and is_valid(value) and is_meant(value) and accepted.isdisjoint(texts)
        ):
            yield "cannot write a valid value", shown


def assert_lint_foresees(xgrammar, cases):
    """Returns how many schemas were tried, and how many showed each kind of disagreement."""
    counts, unforeseen = Counter(), []
    for schema, examples in cases:
        try:
            rules = {finding.rule for finding in lint(schema)}
        except SchemaError:
            continue
        found = list(disagreements(xgrammar, schema, examples))
        counts.update(["schemas", *{kind for kind, _ in found}])
        unforeseen += [
            f"{json.dumps(schema)[:400]} {kind}: {text[:200]!r}"
            for kind, text in found
            if not any(
                re.search(EXCUSES[kind][rule], text) for rule in rules & EXCUSES[kind].keys()
            )
        ][:1]
    print(dict(counts), *unforeseen, sep="\n")
    assert not unforeseen
    return counts


@pytest.mark.parametrize("count", [250, pytest.param(3000, marks=pytest.mark.long)])
def test_lint_foresees_every_disagreement_on_generated_schemas(xgrammar, count):
    dice = random.Random(count)
    schemas = [random_schema(dice) for _ in range(count)]
    schemas += [STRING | {"pattern": random_pattern(dice)} for _ in range(count // 4)]
    counts = assert_lint_foresees(xgrammar, [(schema, ()) for schema in schemas])
    assert counts["schemas"] > count and all(counts[kind] for kind in EXCUSES)


@pytest.mark.parametrize("step", [30, pytest.param(1, marks=pytest.mark.long)])
def test_lint_foresees_every_disagreement_on_real_schemas(xgrammar, corpus, step):
    rows = [row for _, row in read_jsonl(corpus / "schemas/jsonschemabench.jsonl.gz")]
    levels = {}
    for row in rows:
        try:
            levels |= {json.dumps(node): node for node in single_levels(normalize(row["schema"]))}
        except SchemaError:
            continue
    cases = [(node, ()) for node in levels.values()]
    cases += [(row["schema"], [test["data"] for test in row["tests"]]) for row in rows]
    assert assert_lint_foresees(xgrammar, cases[::step])["schemas"] > 0.9 * len(cases) / step


def test_an_optional_group_is_written_whole_or_not_at_all(xgrammar):
    schema, texts = STRING | {"pattern": r"^\d(\.\d+)?$"}, ['"1"', '"1.5"', '"15"']
    assert xgrammar(json.dumps(schema), read=texts)["accepted"] == texts
    assert xgrammar(show(schema).text, read=texts)["accepted"] == texts[:2]
    assert [finding.rule for finding in lint(schema)] == ["optional-group"]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"pattern": "^https://"}, "https://a.b/c", "see https://"),
        (STRING | {"pattern": r"\S"}, " two words", "  "),
        (STRING | {"pattern": r"\.png$|^é"}, "été", "a.png "),
        ({"type": "array", "maxItems": 2}, [1, "a"], [1, 2, 3]),
        ({"type": "object", "minProperties": 1}, {"a": 1}, {}),
        ({"patternProperties": {"^x-": STRING}, "type": "object"}, {"x-a": ""}, {"x-a": 1}),
    ],
)
def test_the_engine_gives_these_their_standard_meaning(xgrammar, schema, valid, invalid):
    texts = [json.dumps(value, ensure_ascii=False) for value in (valid, invalid)]
    assert xgrammar(show(schema).text, read=texts)["accepted"] == texts[:1]
    assert xgrammar(json.dumps(schema), read=texts)["accepted"] == []
