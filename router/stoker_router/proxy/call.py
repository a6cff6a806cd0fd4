"""A client's request, ready to be sent to any replica."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from stoker.prompts.blocks import Key
from stoker.scheduling.bookings import Lease
from stoker.scheduling.catalog import LONGEST_NAME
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
    #: The client's x-session-id.
    session: str = ""
    #: As in `Demand`. Its retries keep the order that its first try got.
    pools: tuple[str, ...] = ()
    has_fallen_back: bool = False
    #: The one replica that can answer.
    pinned: str | None = None
    #: As in `Demand`.
    allowed: Collection[str] | None = None
    #: False if a gateway sends it, which can reach only one replica.
    may_pair: bool = True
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

    @property
    def waiting_bytes(self) -> int:
        """A list of token ids takes far more memory than its text, and counts as a larger body."""
        size = max(self.body_bytes + len(self.headers), self.allowance.request // BODY_COPIES)
        return size + _OVERHEAD_BYTES

    def routing_headers(self) -> bytes:
        """Where it is now. Empty while it waits in the queue."""
        return routing_headers(self, self.lease) if self.lease else b""

    def set_body(self, body: Body) -> None:
        self.body, self.body_bytes = body, len(body.raw)
        self.answer_limit = answer_limit(self.api.shape, body.fields)
        self.has_tools = bool(body.fields.get("tools"))
        self.streams = is_true(body.fields.get("stream"))
        self.sequences = sequences_of(self.api.shape, body.fields)

    def fall_back_to(self, spare: "Call") -> None:
        """Become that copy of itself, which is for another model."""
        assert spare.body
        self.model, self.adapter, self.pools = spare.model, spare.adapter, spare.pools
        self.key, self.other_keys, self.has_fallen_back = spare.key, spare.other_keys, True
        self.set_body(spare.body)

    def demand(
        self, is_first_try: bool, excluded: Collection[str], last_resort: Collection[str]
    ) -> Demand:
        """What the scheduler is told of it."""
        key, body = self.key, self.body
        adapter = self.adapter or (body and body.fields.get("lora_path"))
        longest_prompt = key.longest or key.tokens if key else 0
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
            allowed=self.allowed,
            excluded=excluded,
            last_resort=last_resort,
            may_wait=is_first_try and self.api.computes,
            bytes=self.waiting_bytes,
            session=self.session,
            pools=self.pools,
        )


def served_name(model: Model, adapter: str) -> str:
    """What the engine is asked for, and repeats in its answer."""
    return f"{model.name}:{adapter}" if adapter else model.name


def routing_headers(call: Call, lease: Lease) -> bytes:
    name, reason = lease.replica.name, lease.choice.reason
    pool = lease.replica.capabilities.pool if call.pools else ""
    of_model = _model_headers(served_name(call.model, call.adapter[:LONGEST_NAME]), pool)
    if lease.decoder:
        of_model += f"x-stoker-decode: {lease.decoder.name}\r\n"
    return f"x-stoker-replica: {name}\r\nx-stoker-reason: {reason}\r\n{of_model}".encode()


@lru_cache(maxsize=1024)
def _model_headers(model: str, pool: str) -> str:
    """An adapter's name comes from the client, and may hold anything."""
    lines = f"x-stoker-model: {quote(model, safe='/:@+', errors='replace')}\r\n"
    return f"{lines}x-stoker-pool: {pool}\r\n" if pool else lines
