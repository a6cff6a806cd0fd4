"""Runs in the engine's environment. For each JSON line it compiles a schema as SGLang does, writes
some random texts under the grammar, and says which of the given texts the grammar accepts.
"""

import json
import random
import string
import sys

import xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema

STOP = 0
TOKENS = ["<stop>", *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n", "é"]
CLOSING = {STOP, *map(TOKENS.index, '"}]')}
STRUCTURAL = CLOSING | set(map(TOKENS.index, "[{,-.0"))
MAX_TOKENS = 300

vocabulary = xgrammar.TokenizerInfo([token.encode() for token in TOKENS], stop_token_ids=[STOP])
compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_limit_bytes=2**26)
mask = xgrammar.allocate_token_bitmask(1, len(TOKENS))
mask_bytes = mask.numpy().data


def write(grammar, dice):
    """A random text, or nothing if it did not end. The longer it is, the sooner it closes."""
    matcher, text, haste = xgrammar.GrammarMatcher(grammar), "", dice.choice([1, 4, 20])
    for length in range(MAX_TOKENS):
        matcher.fill_next_token_bitmask(mask)
        bits = int.from_bytes(mask_bytes, "little")
        allowed = [token for token in range(len(TOKENS)) if bits >> token & 1]
        if not allowed:
            break
        weights = [
            0.05 if TOKENS[token].isspace() else 1 + 3 * (token in STRUCTURAL) for token in allowed
        ]
        weights = [
            weight + haste * length / 10 * (token in CLOSING)
            for token, weight in zip(allowed, weights, strict=True)
        ]
        (token,) = dice.choices(allowed, weights)
        if token == STOP:
            return [text]
        matcher.accept_token(token)
        text += TOKENS[token]
    return []


def accepts(grammar, text):
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.accept_string(text) and matcher.accept_token(STOP)


def answer(schema, count, texts):
    try:
        validate_xgrammar_json_schema(json.loads(schema))
        grammar = compiler.compile_json_schema(schema)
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
