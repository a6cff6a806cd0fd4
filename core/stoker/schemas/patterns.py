"""What the engine's grammar compiler makes of regular expressions and EBNF."""

import re
from collections.abc import Iterator

from stoker.schemas.text import SchemaError
from stoker.schemas.validation import matches

MAX_REPEATS = 10_000
#: In a schema's pattern, though not in a bare regex, a larger bound fails a check in xgrammar.
MAX_BOUND = 128
_TOKEN = re.compile(
    r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?[a-zA-Z-]+[:)]|\{\d+(?:,\d*)?\}|.", re.S
)
_REFUSED = {
    r"\(\?<[=!]": "a lookbehind",
    r"\(\?[a-zA-Z-]+[:)]": "a flag",
    r"\\[1-9k]": "a backreference",
    r"\\[bB]": "a word boundary",
    r"\\[pP]|\[(?:\\.|[^\\])*\\[pP].*": "a Unicode class",
}
_EBNF_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*"|\[(?:\\.|[^\]\\\n])*\]|#[^\n]*|\{[\d, ]*\}')
_EBNF_NAME = r"[A-Za-z_][\w.-]*"


def _tokens(pattern: str) -> Iterator[str]:
    return (match[0] for match in _TOKEN.finditer(pattern))


def refused_part(pattern: str) -> str | None:
    special = [token for token in _tokens(pattern) if len(token) > 1]
    found = (what for form, what in _REFUSED.items() for t in special if re.fullmatch(form, t))
    return next(found, None)


def has_lookahead(pattern: str) -> bool:
    return any(token in ("(?=", "(?!") for token in _tokens(pattern))


def largest_bound(pattern: str) -> int:
    return max(map(_bound, _tokens(pattern)), default=1)


def _bound(token: str) -> int:
    is_repeat = token[0] == "{" and len(token) > 1
    return max(int(bound[:12] or 1) for bound in token[1:-1].split(",")) if is_repeat else 1


def repeats(pattern: str) -> int:
    """The largest product of nested repeat bounds, which is how far the compiler unrolls."""
    largest, last = [1], 1
    for token in _tokens(pattern):
        if token[0] == "(":
            largest.append(1)
        elif token == ")" and len(largest) > 1:
            last = largest.pop()
        elif token[0] == "{" and len(token) > 1:
            last *= _bound(token)
        else:
            last = 1
        largest[-1] = max(largest[-1], last)
    return max(largest)


def check_regex(pattern: str) -> None:
    if not pattern:
        raise SchemaError("the regex is empty")
    if part := refused_part(pattern):
        raise SchemaError(f"the engine refuses {part} in a regex")
    if repeats(pattern) > MAX_REPEATS:
        raise SchemaError(f"the regex unrolls to more than {MAX_REPEATS:,} repeats")
    try:
        matches(pattern, "")
    except SchemaError:
        raise SchemaError("not a valid regular expression, or one that is too large") from None


def check_ebnf(grammar: str) -> None:
    bare = _EBNF_TEXT.sub(" ", grammar)
    rules = set(re.findall(rf"(?<![\w.-])({_EBNF_NAME})\s*::=", bare))
    if "root" not in rules:
        raise SchemaError("an EBNF grammar needs a rule `root ::= ...`")
    if re.search(r'["\[\]]', bare) or bare.count("(") != bare.count(")"):
        raise SchemaError("the grammar has an unclosed quote, bracket or parenthesis")
    if unknown := sorted(set(re.findall(_EBNF_NAME, bare)) - rules):
        raise SchemaError(f"the grammar uses {unknown[0]!a:.60}, which no rule defines")
