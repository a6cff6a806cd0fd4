"""A client's request, ready to be sent to any replica."""

import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from stoker.misses.history import Recall
from stoker.prompts.blocks import Key
from stoker.wire.apis import Api, Shape
from stoker.wire.body import Body
from stoker.wire.constraints import Grammar
from stoker_router.pool import Pool, Target

_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{12})[0-9a-f]{32}")


class Constraint(NamedTuple):
    #: Of the grammar as the engine gets it.
    digest: str
    #: What it is counted under.
    name: str
    #: The grammar, unless it is a registered one.
    inline: Grammar | None = None


@dataclass(slots=True)
class Call:
    api: Api
    pool: Pool
    arrived: float
    method: bytes
    #: The path with its query.
    target: bytes
    headers: bytes
    body: Body | None = None
    key: Key | None = None
    adapter: str = ""
    #: The one replica that can answer.
    pinned: str | None = None
    constraint: Constraint | None = None
    has_tools: bool = False
    #: What was known of its prompt when it came.
    recall: Recall = Recall()  # noqa: RUF009
    #: The client's own x-request-id and traceparent.
    client_id: bytes = b""
    traceparent: bytes = b""
    streams: bool = False
    #: Whether the router asks for a usage event that the client did not, and removes it again.
    adds_usage: bool = False

    @property
    def grammar(self) -> str | None:
        return self.constraint.digest if self.constraint else None

    @property
    def kind(self) -> str:
        return "structured" if self.constraint else "tools" if self.has_tools else "plain"

    def set_body(self, body: Body) -> None:
        self.body = body
        self.has_tools = bool(body.fields.get("tools"))
        self.streams = body.fields.get("stream") is True
        if self.streams and self.api.shape in (Shape.CHAT, Shape.COMPLETION):
            options = body.fields.get("stream_options")
            self.adds_usage = options is None or (
                isinstance(options, dict) and not options.get("include_usage")
            )

    def for_replica(self, target: Target) -> tuple[bytes, bytes, str | None]:
        """The headers, the body and the request id. These are all the edits the router makes."""
        headers = self.headers + target.worker.credentials
        if self.body is None:
            return headers, b"", None
        fields = self.body.fields
        edits: dict[str, Any] = {}
        if self.adds_usage:
            edits["stream_options"] = (fields.get("stream_options") or {}) | {"include_usage": True}
        if target.rank is not None:
            headers += b"x-data-parallel-rank: %d\r\n" % target.rank
            if self.api.shape is Shape.GENERATE:  # the one route that does not read the header
                edits["routed_dp_rank"] = target.rank
        request_id = None
        if self.api.id_field:
            # The engine aborts by prefix and refuses duplicates, so a client's own id is unsafe.
            request_id = os.urandom(16).hex()
            if self.api.shape is Shape.RESPONSES:
                request_id = f"resp_{replica_mark(target.replica.name)}{request_id}"
            edits[self.api.id_field] = request_id
        return headers, self.body.edited(edits), request_id


def replica_mark(name: str) -> str:
    """A stored response lives on one replica. Its id names that replica, for every router."""
    return xxh3_64_hexdigest(name.encode())[:12]


def mark_in(response_id: Any) -> str | None:
    match = _RESPONSE_ID.fullmatch(response_id) if isinstance(response_id, str) else None
    return match[1] if match else None
