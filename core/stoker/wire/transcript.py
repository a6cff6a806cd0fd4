"""What a stream has told its client so far, in little more memory than its text."""

from typing import Any, NamedTuple

import msgspec
import orjson

from stoker.wire.apis import Shape

_CUMULATIVE_PIECES_KEPT = 4


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice]


class _Meta(msgspec.Struct, gc=False):
    finish_reason: Any = None


class _Generated(msgspec.Struct, gc=False):
    text: str
    output_ids: list[int]
    meta_info: _Meta


_read_chunks = msgspec.json.Decoder(_Chunk).decode_lines
_read_generated = msgspec.json.Decoder(_Generated).decode_lines


class Said(NamedTuple):
    #: The stream's first event, whose id and time the rest must repeat.
    first: dict[str, Any]
    text: str
    #: Only `/generate` tells them.
    ids: list[int]
    #: How many events had text.
    events: int
    is_finished: bool
    has_usage: bool


class Transcript:
    def __init__(self, shape: Shape, is_incremental: bool, most_pieces: int = 32) -> None:
        """Up to `most_pieces` are kept as they came, since most transcripts are never read."""
        self._most_pieces = most_pieces
        #: Whether each event repeats the whole answer so far.
        self.is_cumulative = shape is Shape.GENERATE and not is_incremental
        self._shape = shape
        self._first = b""
        self._pieces: list[bytes] = []
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._events = 0
        self._is_plain = True
        self._is_finished = self._has_usage = False

    def record(self, events: bytes) -> None:
        """Takes whole events."""
        pieces = self._pieces
        pieces.append(events)
        if not self._first:
            self._first = events.partition(b"\n\n")[0]
        if self.is_cumulative:
            del pieces[:-_CUMULATIVE_PIECES_KEPT]
        elif len(pieces) >= self._most_pieces:
            self._fold()

    def said(self) -> Said | None:
        """None if the stream held anything but plain text."""
        self._fold()
        if not self._is_plain or not self._first:
            return None
        try:
            first = orjson.loads(self._first.removeprefix(b"data:"))
        except orjson.JSONDecodeError:
            return None
        text, ids = "".join(self._texts), self._ids.copy()
        return Said(first, text, ids, self._events, self._is_finished, self._has_usage)

    def _fold(self) -> None:
        lines = b"".join([b"\n\n", *self._pieces]).replace(b"\n\ndata:", b"\n")
        self._pieces.clear()
        try:
            if self._shape is Shape.GENERATE:
                self._fold_generated(_read_generated(lines))
            else:
                self._fold_chunks(_read_chunks(lines))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            self._is_plain = False

    def _fold_chunks(self, chunks: list[_Chunk]) -> None:
        texts = []
        for chunk in chunks:
            if not chunk.choices:
                self._has_usage = True
            for choice in chunk.choices:
                delta = choice.delta
                if text := delta.content if delta else choice.text:
                    texts.append(text)
                if delta and (delta.reasoning_content or delta.tool_calls):
                    self._is_plain = False
                if choice.finish_reason:
                    self._is_finished = True
        self._events += len(texts)
        self._texts.append("".join(texts))

    def _fold_generated(self, events: list[_Generated]) -> None:
        for event in events:
            self._is_finished |= bool(event.meta_info.finish_reason)
            if not self.is_cumulative:
                self._texts.append(event.text)
                self._ids += event.output_ids
            # The ids run ahead of the text while a character is incomplete.
            elif self._texts != [event.text]:
                self._texts, self._ids = [event.text], event.output_ids if event.text else []
