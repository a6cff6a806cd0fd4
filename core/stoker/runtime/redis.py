"""Connect to Redis by URL, directly, through Sentinel, or in cluster mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast
from urllib.parse import parse_qs, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel, SentinelConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.driver_info import DriverInfo
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
)
from redis.exceptions import ConnectionError as RedisConnectionError

from stoker.errors import StokerError

_FORMS = (
    "redis[s]://[[USER]:PASSWORD@]HOST:PORT/DB or "
    "redis[s]+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE/DB"
)


class RedisClient(Redis):
    """A client that also works when the server turns out to be in cluster mode.

    Commands on keys go through `execute` or `run_script`. Publishing and subscribing need nothing
    more, since a cluster passes each message to all of its nodes.
    """

    #: None through Sentinel, which never leads to a cluster.
    url: str | None = None
    _is_sharded = False
    _cluster: RedisCluster | None = None

    async def execute(self, *command: Any) -> Any:
        if not (cluster := self._cluster):
            try:
                return await self.execute_command(*command)  # type: ignore[no-untyped-call]
            except ReadOnlyError:
                # After a failover by DNS or a Service, open connections lead to the old primary.
                await self.connection_pool.disconnect(inuse_connections=False)
                raise
            except AskError:  # MOVED or ASK: another node has the key
                cluster = await self._join_cluster()
        with _as_connection_error():
            return await cluster.execute_command(*command)

    async def run_script(self, script: str, keys: Sequence[str], *arguments: object) -> Any:
        """A cluster wants a script's keys in one slot, so there the others are tagged with the
        first. The first has the same name everywhere, and so survives a move to a cluster.
        """
        if not self._is_sharded:
            try:
                return await self.execute("EVAL", script, len(keys), *keys, *arguments)
            except ClusterCrossSlotError:
                self._is_sharded = True
                with suppress(RedisError):  # behind a proxy, the slots are there and the nodes not
                    await self._join_cluster()
        tagged = [keys[0], *(f"{key}{{{keys[0]}}}" for key in keys[1:])]
        return await self.execute("EVAL", script, len(keys), *tagged, *arguments)

    async def _join_cluster(self) -> RedisCluster:
        with _as_connection_error():
            options = _options() | {"require_full_coverage": False}
            cluster = await RedisCluster.from_url(self.url or "", **options)
        if self._cluster:  # another command was quicker
            await cluster.aclose()
        self._cluster = self._cluster or cluster
        return self._cluster


def connect(url: str) -> RedisClient:
    """Nothing is sent until the first command. Callers set their own time limits, and retry."""
    try:
        if "+sentinel" in url.partition(":")[0]:
            return _through_sentinel(url, _options())
        client = cast(RedisClient, RedisClient.from_url(url, **_options()))
    except ValueError:
        # The library's message may quote the URL, password included.
        raise StokerError(f"a Redis URL has the form {_FORMS}") from None
    client.url = url
    return client


async def disconnect(redis: RedisClient) -> None:
    if isinstance(pool := redis.connection_pool, SentinelConnectionPool):
        for sentinel in pool.sentinel_manager.sentinels:
            await sentinel.aclose()
    if redis._cluster:
        await redis._cluster.aclose()
    await redis.aclose()


def _options() -> dict[str, Any]:
    return {
        "socket_connect_timeout": 1,
        "socket_timeout": None,
        "retry": Retry(NoBackoff(), 0),
        "driver_info": _driver_info(),
    }


#: Without this, each new connection reads package metadata from the disk.
_driver_info = cache(DriverInfo)


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """The cluster client's own errors are no `RedisError`, which is what callers catch."""
    try:
        yield
    except RedisClusterException as error:
        raise RedisConnectionError from error


def _through_sentinel(url: str, options: dict[str, Any]) -> RedisClient:
    """Sentinels get the same password, unless `?sentinel_password=` gives theirs, or is empty."""
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    if not service or not hosts:
        raise ValueError
    given: dict[str, Any] = dict(
        parse_url(f"redis://{credentials}{at}host/{database}?{parts.query}")
    )
    del given["host"]
    given.pop("sentinel_password", None)
    options = options | given | ({"ssl": True} if parts.scheme.startswith("rediss") else {})
    own = options | {"db": 0, "socket_timeout": 1}
    for password in parse_qs(parts.query, keep_blank_values=True).get("sentinel_password", ()):
        own |= {"username": None, "password": password or None}
    addresses = (urlsplit(f"//{host}") for host in hosts.split(","))
    sentinels = [(address.hostname or "", address.port or 26379) for address in addresses]
    manager = Sentinel(sentinels, sentinel_kwargs=own, **options)
    return manager.master_for(service, RedisClient)  # type: ignore[no-any-return]
