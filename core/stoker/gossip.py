"""What routers and the operator tell each other. It is published through Redis, never stored."""

import msgspec
from redis.asyncio import Redis

from stoker.prompts.blocks import Key

ReplicaId = tuple[str, str]  # model and replica


class News(msgspec.Struct, tag=True):
    router: str
    placed: list[tuple[ReplicaId, Key]]
    #: Requests in flight and tokens queued: what has changed, or in a heartbeat, everything.
    loads: dict[ReplicaId, tuple[int, int]]
    is_heartbeat: bool
    #: Requests and tokens since the last news, for each tenant that has a limit.
    spent: dict[str, tuple[int, int]] = {}


class CatchUp(msgspec.Struct, tag=True):
    """Asks a router for all that it knows."""

    router: str


class Memory(msgspec.Struct, tag=True):
    model: str
    shares: dict[int, float] = {}
    caches: dict[str, tuple[list[int], list[int]]] = {}


class Warmed(msgspec.Struct, tag=True):
    """Warming has put these in the replica's caches."""

    replica: str
    prefixes: list[Key] = []
    #: Digests.
    grammars: list[str] = []


Message = News | CatchUp | Memory | Warmed
decode = msgspec.msgpack.Decoder(Message).decode
encode = msgspec.msgpack.encode


def channel(redis: Redis) -> str:
    # Channels span all of a server's databases, so the number keeps installations apart.
    return f"stoker:routers:v1:{redis.connection_pool.connection_kwargs.get('db', 0)}"
