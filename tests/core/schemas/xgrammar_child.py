"""Runs in the engine's environment. For each JSON line it compiles a schema as SGLang does, writes
some random texts under the grammar, and says which of the given texts the grammar accepts.
"""

import json
import random
import string
import sys
from collections import Counter
from functools import cache, lru_cache

import xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema

STOP = 0
TOKENS = ["<stop>", *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n", "é"]
CLOSING = {STOP, *map(TOKENS.index, '"}]')}
STRUCTURAL = CLOSING | set(map(TOKENS.index, "[{,-.0"))
MAX_TOKENS = 300

vocabulary = xgrammar.TokenizerInfo([token.encode() for token in TOKENS], stop_token_ids=[STOP])
compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
mask = xgrammar.allocate_token_bitmask(1, len(TOKENS))
mask_bytes = mask.numpy().data


@cache
def choices(bits):
    """The tokens that a mask allows, each as often as it should be drawn, and those that close."""
    allowed = [token for token in range(len(TOKENS)) if bits >> token & 1]
    weights = {t: 1 if TOKENS[t].isspace() else 80 if t in STRUCTURAL else 20 for t in allowed}
    return list(Counter(weights).elements()), sorted(CLOSING.intersection(allowed))


def write(grammar, dice):
    """A random text, or nothing if it did not end. The longer it is, the sooner it closes."""
    matcher, text, patience = xgrammar.GrammarMatcher(grammar), "", dice.choice([10, 40, 150])
    for length in range(MAX_TOKENS):
        matcher.fill_next_token_bitmask(mask)
        allowed, closing = choices(int.from_bytes(mask_bytes, "little"))
        if not allowed:
            break
        token = dice.choice(closing if closing and dice.random() < length / patience else allowed)
        if token == STOP:
            return [text]
        matcher.accept_token(token)
        text += TOKENS[token]
    return []


def accepts(grammar, text):
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.accept_string(text) and matcher.accept_token(STOP)


@lru_cache(maxsize=2)
def compiled(schema):
    validate_xgrammar_json_schema(json.loads(schema))
    return compiler.compile_json_schema(schema)


def answer(schema, count, texts):
    try:
        grammar = compiled(schema)
    except (RuntimeError, ValueError) as error:
        return {"refusal": str(error)[-200:], "written": [], "accepted": []}
    dice = random.Random(schema)
    return {
        "refusal": None,
        "written": [text for _ in range(count) for text in write(grammar, dice)],
        "accepted": [text for text in texts if accepts(grammar, text)],
    }


for line in sys.stdin:
    print("answer:", json.dumps(answer(*json.loads(line))), flush=True)
