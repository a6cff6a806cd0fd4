"""Chained block hashes: equal hashes mean equal prompts up to the end of that block."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
# Blocks are 64 tokens up to 4,096, then 256 up to 16,384, then 1,024. A match is still known
# to within 7%, and a 100k-token prompt takes an eighth of the time and index memory.
_SMALL, _MEDIUM, _LARGE = 64, 256, 1024
_MEDIUM_FROM, _LARGE_FROM = 64, 112


def block_tokens(depth: int) -> int:
    """The size of the block that follows `depth` whole blocks."""
    return _SMALL if depth < _MEDIUM_FROM else _MEDIUM if depth < _LARGE_FROM else _LARGE


def tokens_in(depth: int) -> int:
    """The tokens in the first `depth` blocks."""
    if depth <= _MEDIUM_FROM:
        return depth * _SMALL
    if depth <= _LARGE_FROM:
        return 4096 + (depth - _MEDIUM_FROM) * _MEDIUM
    return 16384 + (depth - _LARGE_FROM) * _LARGE


def depth_of(tokens: int) -> int:
    """The whole blocks in that many tokens."""
    if tokens <= 4096:
        return tokens // _SMALL
    if tokens <= 16384:
        return _MEDIUM_FROM + (tokens - 4096) // _MEDIUM
    return _LARGE_FROM + (tokens - 16384) // _LARGE


def pack(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


class Chain(NamedTuple):
    """A position in a prompt: the last whole block's hash, and the packed tokens after it."""

    head: int
    depth: int = 0
    rest: bytes = b""

    @classmethod
    def start(cls, model: str, adapter: str = "", salt: str = "", extra_key: str = "") -> "Chain":
        """Seed a chain with everything that partitions the engine's cache."""
        return cls(xxh3_64_intdigest(ascii((model, adapter, salt, extra_key)).encode()))

    @property
    def tokens(self) -> int:
        return tokens_in(self.depth) + len(self.rest) // TOKEN_BYTES

    @property
    def digest(self) -> int:
        """Identifies this exact position, partial block included."""
        return xxh3_64_intdigest(self.rest, self.head)

    def extend(self, packed: bytes) -> tuple["Chain", list[int]]:
        """The position after these tokens, and the blocks that they complete."""
        head, depth, rest = self
        data = rest + packed
        blocks = []
        start = 0
        while (end := start + block_tokens(depth) * TOKEN_BYTES) <= len(data):
            head = xxh3_64_intdigest(data[start:end], head)
            blocks.append(head)
            start = end
            depth += 1
        return Chain(head, depth, data[start:]), blocks


class Opening(NamedTuple):
    """The prompt up to the end of the first user message, which every later turn repeats."""

    digest: int
    depth: int
    tokens: int

    @classmethod
    def at(cls, chain: Chain) -> "Opening":
        return cls(chain.digest, chain.depth, chain.tokens)


@dataclass(slots=True)
class Key:
    """What placement knows of a prompt."""

    tokens: int
    blocks: list[int]
    opening: Opening | None = None

    @property
    def path(self) -> list[int]:
        """Every hash that names a prefix of this prompt, shortest first."""
        if self.opening is None:
            return self.blocks
        digest, depth, _ = self.opening
        return [*self.blocks[:depth], digest, *self.blocks[depth:]]
