"""Text to blocks, without tokenizing a repeated prefix twice."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tokenizers import CompiledTokenizer
from xxhash import xxh3_64_intdigest

from stoker.prompts.blocks import Chain, Opening, pack

_PIECE_CHARS = 1024
_PIECES_REMEMBERED = 32_768
_SHORTEST_REMEMBERED = 256
# Places where most tokenizers never join the two sides: before a word that follows a word, and
# at the start of a line. Each match ends at the cut.
_CUTS = (r"[^\W\d_](?= [^\W\d_])", r"\S\n(?=[^\W\d_])")
_CUT_SAMPLE = (
    "Out of the box, it is one of the best.\nThe end:\nof 2 lines\n第一行。\n第二行 и ещё одна\nx = y"
)


class Encoder:
    """Long text is cut into pieces at places that depend only on what comes before them, so two
    prompts with a common prefix have common pieces. The blocks of each piece are remembered.

    Without a tokenizer, four bytes of text count as one token. Safe to use from several threads.
    """

    def __init__(self, tokenizer: CompiledTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._cut = re.compile("|".join(filter(self._changes_no_token, _CUTS)) or r"(?!)")
        self._recent: dict[int, tuple[Chain, list[int]]] = {}
        self._older: dict[int, tuple[Chain, list[int]]] = {}
        #: What the tokenizer puts before and after a raw prompt, such as a begin-of-text token.
        self.raw_prefix, self.raw_suffix = self._special_affixes()

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def encode(self, text: str) -> bytes:
        """Packed token ids, with no special tokens added."""
        if self._tokenizer is None:
            return text.encode()
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, padding=None, truncation=None
        )
        return pack(encoding.ids)

    def walk(
        self, chain: Chain, text: str, opening_at: int | None = None
    ) -> tuple[Chain, list[int], Opening | None]:
        blocks: list[int] = []
        opening = None
        for start, end in self._pieces(text):
            if opening_at is not None and start < opening_at <= end:
                opening = Opening.at(self._advance(chain, text[start:opening_at])[0])
            chain, completed = self._advance(chain, text[start:end])
            blocks += completed
        return chain, blocks, opening

    def _pieces(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        # Pieces grow with the prompt, as blocks do.
        while cut := self._cut.search(text, start + min(_PIECE_CHARS + start // 4, 16_384)):
            yield start, (start := cut.end())
        yield start, len(text)

    def _advance(self, chain: Chain, piece: str) -> tuple[Chain, list[int]]:
        if len(piece) < _SHORTEST_REMEMBERED:
            return chain.extend(self.encode(piece))
        name = xxh3_64_intdigest(piece.encode(), chain.digest)
        step = self._recent.get(name)
        if step is None:
            step = self._older.get(name) or chain.extend(self.encode(piece))
            if len(self._recent) >= _PIECES_REMEMBERED // 2:
                self._older, self._recent = self._recent, {}
            self._recent[name] = step
        return step

    def _changes_no_token(self, cut: str) -> bool:
        added = self._tokenizer.added_tokens.values() if self._tokenizer else ()
        if any(re.search(cut, token.content) for token in added):
            return False
        ends = [0, *(match.end() for match in re.finditer(cut, _CUT_SAMPLE)), len(_CUT_SAMPLE)]
        pieces = (self.encode(_CUT_SAMPLE[start:end]) for start, end in pairwise(ends))
        return b"".join(pieces) == self.encode(_CUT_SAMPLE)

    def _special_affixes(self) -> tuple[bytes, bytes]:
        if self._tokenizer is None:
            return b"", b""
        wrapped = pack(self._tokenizer.encode("word", padding=None, truncation=None).ids)
        before, _, after = wrapped.partition(self.encode("word"))
        return before, after
