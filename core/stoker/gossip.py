"""What routers and the operator tell each other. It is published through Redis, never stored."""

import msgspec
from redis.asyncio import Redis

from stoker.prompts.blocks import Key
from stoker.scheduling.sharing import PoolUpdate

ReplicaId = tuple[str, str]  # model and replica


# Tags and field names are the wire format, which routers of different releases share.
class LoadUpdate(msgspec.Struct, tag="News"):
    """What one router has placed since its last update, and its load."""

    router: str
    placed: list[tuple[ReplicaId, Key]]
    #: Requests in flight and tokens queued: what has changed, or in a heartbeat, everything.
    loads: dict[ReplicaId, tuple[int, int]]
    is_heartbeat: bool
    #: Requests and tokens since the last update, for each tenant that has a limit.
    spent: dict[str, tuple[int, int]] = {}
    #: By model: reservations, and conversations whose turn has begun or ended.
    pools: dict[str, PoolUpdate] = {}


class CatchUp(msgspec.Struct, tag=True):
    """Asks a router for all that it knows."""

    router: str


class IndexSnapshot(msgspec.Struct, tag="Memory"):
    """Part of the answer to `CatchUp`: prefixes' popularity, or a replica's index."""

    model: str
    shares: dict[int, float] = {}
    caches: dict[str, tuple[list[int], list[int]]] = {}


class Warmed(msgspec.Struct, tag=True):
    """Warming has put these in the replica's caches."""

    replica: str
    prefixes: list[Key] = []
    #: Digests.
    grammars: list[str] = []


class Copied(msgspec.Struct, tag=True):
    """A router has prefilled a conversation's prompt, or its beginning, on a replica."""

    router: str
    model: str
    replica: str
    key: Key
    #: The conversation's id, once the prompt is whole.
    conversation: int | None = None


class DrainOrder(msgspec.Struct):
    """To drain a worker, or to undo that. Times are seconds since 1970."""

    given_at: float
    drains: bool
    #: When the drain's time is up, or when the undo may be forgotten.
    until: float


class DrainProgress(msgspec.Struct):
    """One router's part of a drain: conversations moved and still to move, and open requests."""

    moved: int
    moved_tokens: int
    waiting: int
    requests: int
    is_closed: bool


class DrainReport(msgspec.Struct, tag=True):
    """The orders that a router knows, and how far it has got, by worker."""

    router: str
    orders: dict[str, DrainOrder]
    progress: dict[str, DrainProgress]


class StatusQuestion(msgspec.Struct, tag=True):
    """Asks every router for its status."""

    router: str


class StatusReport(msgspec.Struct, tag=True):
    """The answer: that router's own `/status.json`, without the text of prompts."""

    router: str
    status: bytes


# A router ignores a message whose tag it does not know.
Message = (
    LoadUpdate
    | CatchUp
    | IndexSnapshot
    | Warmed
    | Copied
    | DrainReport
    | StatusQuestion
    | StatusReport
)
decode = msgspec.msgpack.Decoder(Message).decode
encode = msgspec.msgpack.encode


def channel(redis: Redis) -> str:
    # Channels span all of a server's databases, so the number keeps installations apart.
    return f"stoker:routers:v1:{redis.connection_pool.connection_kwargs.get('db', 0)}"
