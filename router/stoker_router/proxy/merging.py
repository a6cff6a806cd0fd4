"""Several answers from a decode replica, read as if they were one."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from stoker.engine.upstream import Connection, UpstreamError
from stoker.wire.pairs import DONE, Merger
from stoker_router.http.exchange import Exchange

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


class MergedAnswer:
    """Feeds one exchange from several, and stands in for its connection and transport."""

    def __init__(self, parts: Sequence[Exchange], merger: Merger, into: Exchange) -> None:
        self.transport = self
        self._parts = parts
        self._merger = merger
        self._into = into
        self._is_reading = True

    def start(self) -> None:
        """Every part has had its first output, or has ended well."""
        into, first = self._into, self._parts[0]
        into.connection = cast(Connection, self)
        into.on_head(first.status, first.headers)
        if not first.scanner:
            try:
                into.on_data(self._merger.whole([part.take_held() for part in self._parts]))
            except _UNREADABLE:
                into.abandon(UpstreamError("sent an answer of an unknown form"))
            if not into.ended:
                into.on_end(None)
            return
        for sample, part in enumerate(self._parts):
            part.sink, part.when_ended = partial(self._take, sample), self._end_if_over
            self._take(sample, part.take_held())
        self._end_if_over()

    def abandon(self, _: Exchange) -> None:
        for part in self._parts:
            part.abandon()

    def is_reading(self) -> bool:
        return self._is_reading

    def pause_reading(self) -> None:
        self._is_reading = False
        for connection in self._open_connections():
            connection.transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_reading = True
        for connection in self._open_connections():
            connection.transport.resume_reading()

    def _open_connections(self) -> list[Connection]:
        return [part.connection for part in self._parts if part.connection and not part.ended]

    def _take(self, sample: int, events: bytes) -> None:
        if self._into.ended:
            return
        try:
            merged = self._merger.events(sample, events)
        except _UNREADABLE:
            self._into.abandon(UpstreamError("sent an event of an unknown form"))
        else:
            self._into.on_data(merged)

    def _end_if_over(self) -> None:
        into = self._into
        failed = next((part for part in self._parts if part.ended and part.outcome != 200), None)
        if into.ended or not (failed or all(part.ended for part in self._parts)):
            return
        if not (failed and failed.error):
            into.on_data(DONE if failed else self._merger.ending())
        into.on_end(failed.error if failed else None)
