"""A client's request, ready to be sent to any replica."""

from dataclasses import dataclass, field
from random import getrandbits
from typing import Any, NamedTuple

from stoker.misses.history import Recall
from stoker.prompts.blocks import Key
from stoker.wire.apis import Api, Shape, answer_limit, is_true, width_of
from stoker.wire.body import Body
from stoker.wire.constraints import Grammar
from stoker_router.fleet.pool import Pool, Target
from stoker_router.tenancy.rules import new_response_id
from stoker_router.tenancy.tenant import Tenant

_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")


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
    tenant: Tenant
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
    answer_limit: int | None = None
    width: int = 1
    #: What was known of its prompt when it came.
    recall: Recall = Recall()  # noqa: RUF009
    #: The client's own x-request-id and traceparent.
    client_id: bytes = b""
    traceparent: bytes = b""
    streams: bool = False
    #: Whether the router asks for a usage event that the client did not, and removes it again.
    adds_usage: bool = False
    #: Whether it asks for the rest of an answer whose beginning the client has.
    is_continuation: bool = False
    #: The tokens that its tenant's limit has been charged ahead.
    charged: int = 0
    #: The replicas that have refused it, and those that its connection was lost to.
    refused_by: list[str] = field(default_factory=list)
    lost_on: list[Target] = field(default_factory=list)

    @property
    def grammar(self) -> str | None:
        return self.constraint.digest if self.constraint else None

    @property
    def kind(self) -> str:
        return "structured" if self.constraint else "tools" if self.has_tools else "plain"

    @property
    def pinned_bit(self) -> int:
        target = self.pool.targets.get(self.pinned) if self.pinned else None
        return target.replica.bit if target else 0

    @property
    def prompt_tokens(self) -> int:
        """A guess, if it has no key."""
        return self.key.tokens if self.key else len(self.body.raw) // 4 if self.body else 0

    def set_body(self, body: Body) -> None:
        self.body = body
        self.answer_limit = answer_limit(self.api.shape, body.fields)
        self.has_tools = bool(body.fields.get("tools"))
        self.streams = is_true(body.fields.get("stream"))
        self.width = width_of(self.api.shape, body.fields)
        has_usage = self.pool.identity.info.stream_response_default_include_usage
        if self.streams and self.api.shape in (Shape.CHAT, Shape.COMPLETION) and not has_usage:
            options = body.fields.get("stream_options")
            self.adds_usage = options is None or (
                isinstance(options, dict) and not is_true(options.get("include_usage"))
            )

    def for_replica(self, target: Target) -> tuple[bytes, bytes, str | None]:
        """The headers, the body and the request id."""
        headers = self.headers + target.worker.credentials
        if self.body is None:
            return headers, b"", None
        fields = self.body.fields
        edits: dict[str, Any] = {}
        if self.adds_usage:
            edits["stream_options"] = (fields.get("stream_options") or {}) | {"include_usage": True}
        for name in fields.keys() & _RANK_FIELDS:
            edits[name] = target.rank
        if target.rank is not None:
            headers += b"x-data-parallel-rank: %d\r\n" % target.rank
            if self.api.shape is Shape.GENERATE:  # it does not read the header
                edits["routed_dp_rank"] = target.rank
        request_id = None
        if self.api.id_field:
            # The engine aborts by prefix and refuses duplicates, so a client's own id is unsafe.
            request_id = f"{getrandbits(128):032x}"
            if self.api.shape is Shape.RESPONSES:
                request_id = new_response_id(self.tenant, target.replica.name)
            edits[self.api.id_field] = request_id
        return headers, self.body.edited(edits), request_id
