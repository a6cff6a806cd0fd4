"""A client's request, ready to be sent to any replica."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from stoker.prompts.blocks import Key
from stoker.scheduling.bookings import Lease
from stoker.scheduling.demand import Demand
from stoker.wire.apis import Api, answer_limit, is_true, sequences_of
from stoker.wire.body import Body
from stoker.wire.constraints import Grammar
from stoker_router.fleet.model import Model
from stoker_router.http.memory import BODY_COPIES, Allowance
from stoker_router.tenancy.tenant import Tenant

#: What a waiting request takes beside its body and headers: its connection, task and key.
_OVERHEAD_BYTES = 4096


class Constraint(NamedTuple):
    """The grammar that an answer must follow."""

    #: Of the grammar as the engine gets it.
    digest: str
    #: What it is counted under.
    name: str
    #: The grammar, unless it is a registered one.
    inline: Grammar | None = None


@dataclass(slots=True)
class Call:
    """What the client asked for. Each try to answer it is an `Attempt`."""

    api: Api
    model: Model
    tenant: Tenant
    arrived: float
    method: bytes
    #: The path with its query.
    target: bytes
    headers: bytes
    allowance: Allowance
    #: The client's own x-request-id and traceparent.
    client_id: bytes = b""
    traceparent: bytes = b""
    adapter: str = ""
    #: The one replica that can answer.
    pinned: str | None = None
    constraint: Constraint | None = None
    #: Whether it asks for the rest of an answer whose beginning the client has.
    is_continuation: bool = False
    #: It is dropped once a stream has begun, which may last for minutes.
    body: Body | None = None
    body_bytes: int = 0
    key: Key | None = None
    other_keys: dict[str, Key] | None = None
    has_tools: bool = False
    answer_limit: int | None = None
    sequences: int = 1
    streams: bool = False
    #: Of its latest attempt.
    lease: Lease | None = None

    @property
    def grammar(self) -> str | None:
        return self.constraint.digest if self.constraint else None

    @property
    def kind(self) -> str:
        return "structured" if self.constraint else "tools" if self.has_tools else "plain"

    @property
    def prompt_tokens(self) -> int:
        """A guess, if it has no key."""
        return self.key.tokens if self.key else self.body_bytes // 4

    def routing_headers(self) -> bytes:
        """Where it is now. Empty while it waits in the queue."""
        return routing_headers(self.lease) if self.lease else b""

    def set_body(self, body: Body) -> None:
        self.body, self.body_bytes = body, len(body.raw)
        self.answer_limit = answer_limit(self.api.shape, body.fields)
        self.has_tools = bool(body.fields.get("tools"))
        self.streams = is_true(body.fields.get("stream"))
        self.sequences = sequences_of(self.api.shape, body.fields)

    def demand(
        self, is_first_try: bool, excluded: Collection[str], last_resort: Collection[str]
    ) -> Demand:
        """What the scheduler is told of it."""
        key, body = self.key, self.body
        adapter = self.adapter or (body and body.fields.get("lora_path"))
        longest_prompt = key.longest or key.tokens if key else 0
        # A list of token ids takes far more memory than its text, and counts as a larger body.
        size = max(self.body_bytes + len(self.headers), self.allowance.request // BODY_COPIES)
        return Demand(
            model=self.model.name,
            tenant=self.tenant.share,
            key=key,
            other_keys=self.other_keys,
            answer_limit=self.answer_limit,
            sequences=self.sequences,
            streams=self.streams,
            route=self.api.path,
            adapter=adapter if isinstance(adapter, str) else "",
            context_tokens=longest_prompt + (self.answer_limit or 0),
            pinned=self.pinned,
            excluded=excluded,
            last_resort=last_resort,
            may_wait=is_first_try and self.api.computes,
            bytes=size + _OVERHEAD_BYTES,
        )


def routing_headers(lease: Lease) -> bytes:
    name, reason = lease.replica.name, lease.choice.reason
    return f"x-stoker-replica: {name}\r\nx-stoker-reason: {reason}\r\n".encode()
