"""Seeded schemas, and values to try them with."""

from stoker.schemas.tree import IN_PLACE, PLAIN, rebuilt, target, walk
from tests.core.schemas.models import INTEGER, STRING

FORMATS = [
    "date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid",
    "uri-reference", "uri-template", "json-pointer", "relative-json-pointer", "phone",
]  # fmt: skip
VALUES = [
    None, True, 0, 1, 2, 3, -1, 7, 100, 0.5, -2.25, 0.1234567, 1e-9, 10**15, "", "a", "ab", "b a",
    "é", "a\nb", 'a"', "a\\b", "https://a.b/c", "2024-02-29", [], [1], ["a"], [1, 1], [1, "a", 2],
    {}, {"a": 1}, {"a": "a"}, {"a": 1, "b": 2}, {"xa": 1}, {"xa": "a"},
]  # fmt: skip
PATTERN_PARTS = [
    "a", "b", "é", "x", ".", r"\d", r"\w", r"\s", r"\S", r"\W", "[a-c]", "[^a]", "[ -~]", "[à-ü]",
    r"\.", "/", r"\n", '"', r"\\", "(a|b)", "(?:ab)", "(^a|b)", "(a$)", "(?=a)", r"\b", "😀",
]  # fmt: skip


def random_pattern(dice):
    def sequence(parts, depth):
        def part():
            if depth and dice.random() < 0.4:
                choices = [sequence(parts, depth - 1) for _ in range(dice.randint(1, 2))]
                return f"({'|'.join(choices)})"
            return dice.choice(parts)

        repeats = dice.choices(["", "", "", "+", "*", "?", "{2}", "{1,3}"], k=dice.randint(1, 3))
        return "".join(part() + repeat for repeat in repeats)

    def branch():
        body = sequence(PATTERN_PARTS, 0) if dice.random() < 0.6 else sequence("abc", 2)
        return dice.choice(["^", "^", ""]) + body + dice.choice(["$", "$", ""])

    return "|".join(branch() for _ in range(dice.choice([1, 1, 1, 2])))


def random_schema(dice, depth=1):
    """A type with a few of its keywords, and now and then a keyword that is not its own."""

    def child():
        simple = dice.choice([INTEGER, INTEGER, STRING, {}])
        return random_schema(dice, depth - 1) if depth and dice.random() < 0.3 else simple

    def choices():
        return [random_schema(dice, 0) for _ in range(dice.randint(1, 2))]

    def count():
        return dice.randint(0, 3)

    def bound():
        return dice.choice([-3, 0, 1, 2, 100, 0.5, -2.25, 1e-9, 1e30])

    def names():
        return dice.sample("ab", dice.randint(0, 2))

    def rest():
        return dice.choice([False, True, child()])

    numbers = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    keywords = {
        "integer": numbers | {"multipleOf": lambda: 2},
        "number": numbers,
        "string": {
            "minLength": count,
            "maxLength": count,
            "pattern": lambda: random_pattern(dice),
            "format": lambda: dice.choice(FORMATS),
        },
        "array": {
            "items": rest,
            "prefixItems": lambda: [child() for _ in range(dice.randint(1, 2))],
            "unevaluatedItems": rest,
            "minItems": count,
            "maxItems": count,
            "uniqueItems": lambda: True,
        },
        "object": {
            "properties": lambda: {name: child() for name in sorted(names())},
            "required": names,
            "additionalProperties": rest,
            "unevaluatedProperties": rest,
            "patternProperties": lambda: {dice.choice(["^x", "^x.$", "^[a-c]+$", "a"]): child()},
            "propertyNames": lambda: dice.choice(
                [{"maxLength": 2}, {"pattern": "^x"}, {"enum": ["a"]}]
            ),
            "minProperties": count,
            "maxProperties": count,
        },
    }
    anywhere = {
        "enum": lambda: dice.sample(VALUES, 3),
        "const": lambda: dice.choice([*VALUES, 2**64 + 1]),
        "x-note": lambda: 1,
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], choices),
    }
    kind = dice.choice([*keywords, "string", "object"])
    schema = dice.choices([{"type": kind}, {"type": [kind, "null"]}, {}], [8, 1, 1])[0]
    for keyword in dice.sample(list(keywords[kind]), dice.choice([0, 1, 1, 2, 2, 3])):
        schema[keyword] = keywords[kind][keyword]()
    if dice.random() < 0.2:
        keyword = dice.choice(list(anywhere))
        schema[keyword] = anywhere[keyword]()
    return schema


def single_levels(root):
    """Each node of a normalized schema, with integers in place of its properties and items.

    In a whole schema, a finding about one node would excuse a fault in any other.
    """

    def cut(node, depth):
        if isinstance(node, bool):
            return node
        if depth > 3:
            return INTEGER
        if "$ref" in node:
            siblings = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
            node = siblings | {"allOf": [*node.get("allOf", ()), target(root, node["$ref"])]}

        def child(schema, path):
            if path.split("/")[1] in IN_PLACE | {"propertyNames"}:
                return cut(schema, depth + 1)
            return schema if isinstance(schema, bool) else INTEGER

        wording = {"$defs", "$schema", "title", "description", "default", "examples"}
        return rebuilt({k: v for k, v in node.items() if k not in wording}, "#", child)

    return [cut(node, 0) for node, _ in walk(root) if node.keys() & (PLAIN | IN_PLACE)]


def mutated(value, dice):
    """The value with one small change. Properties keep their order."""
    if isinstance(value, str):
        at, letter = dice.choice([0, len(value), len(value) // 2]), dice.choice('aZ0 é\n"\\')
        return value[:at] + letter + value[at + dice.randint(0, 1) :]
    if isinstance(value, list):
        changed = [*value[:-1], *(mutated(item, dice) for item in value[-1:])]
        return dice.choice([changed, value[:-1], [*value, dice.choice([1, "a"])], value * 2])
    if isinstance(value, dict):
        name = dice.choice([*value, "xb", "zz"])
        if name not in value:
            return value | {name: dice.choice([1, "a"])}
        without = {key: item for key, item in value.items() if key != name}
        return dice.choice([without, value | {name: mutated(value[name], dice)}])
    if type(value) in (int, float) and abs(value) < 10**9:
        return round(value + dice.choice([1, -1, 0.5, -0.25, 1e-7]), 7)
    return dice.choice(VALUES)
