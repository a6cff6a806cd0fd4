"""What counts as a client's key. A placeholder does not, since anyone could guess it."""

import re
from hashlib import sha256

from stoker.errors import StokerError
from stoker.runtime.settings import UNFILLED

_DIGEST = re.compile(r"sha256:(.*)", re.IGNORECASE)
_IF_IT_IS_ONE = "if it is a key, give it as sha256:DIGEST"
# Each pattern must match the whole text, and is narrow enough that a random key does not.
_NOT_KEYS = {
    "is a variable that was not filled in": UNFILLED.pattern,
    "is a reference to a secret, which Stoker does not look up": (
        r"(?i:\w+://.*|(env|file|vault|secret):.+|os\.environ.+)|ENC\[.*"
    ),
    "is a placeholder": (
        r"(?i:(sk-)?((change|replace|fill)[-_]?(me|this|in)|(your|insert)[-_][a-z_-]*(key|token)"
        r"([-_]here)?|[a-z_-]+[-_]here|placeholder|redacted|todo|tbd|fixme|x{3,}[x-]*)"
        r"|null|none|nil|undefined|nan|#?n/a|[\w-]*(\.{3,}|\*{3,})[\w-]*|[\W_]+)"
    ),
    "is a comment; start one with #": r"(//|;)[\w.-]+|/\*.*\*/|<!--.*",
    "is NAME=VALUE; give the value alone": r"([A-Z_]{3,}\d*|(?i:\w*(key|token)s?))=[\w\"'].*",
    "has a separator; give each key by itself": r"[\w\"'@.-]*([,;][\w\"'@.-]*)+",
    "is part of a JSON document": r"[{\[]+\".*",
}
#: No placeholder is longer, and the patterns take time with the square of the length.
_LONGEST_CHECKED = 100


def digest_of(key: str) -> bytes:
    """A key may be given by its digest, so that the file holds no secret."""
    if not re.fullmatch(r"[!-~]+", key):
        raise StokerError("a key must be printable ASCII, with no spaces")
    if given := _DIGEST.fullmatch(key):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", given[1]):
            raise StokerError("sha256: must be followed by 64 hex digits")
        if (digest := bytes.fromhex(given[1])) == sha256().digest():
            raise StokerError("this is the digest of an empty key")
        return digest
    if len(key) <= _LONGEST_CHECKED:
        for problem, pattern in _NOT_KEYS.items():
            if re.fullmatch(pattern, key):
                raise not_a_key(problem)
    return sha256(key.encode()).digest()


def not_a_key(problem: str) -> StokerError:
    return StokerError(f"this {problem} ({_IF_IT_IS_ONE})")
