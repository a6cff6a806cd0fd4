"""Connect to Redis by URL, directly or through Sentinel."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.asyncio import Redis, Sentinel, SentinelConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.driver_info import DriverInfo
from redis.exceptions import ReadOnlyError

from stoker.errors import StokerError

_FORMS = (
    "redis[s]://[[USER]:PASSWORD@]HOST:PORT/DB or "
    "redis[s]+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE/DB"
)


def connect(url: str) -> Redis:
    """Nothing is sent until the first command. Callers set their own time limits, and retry."""
    options: dict[str, Any] = {
        "socket_connect_timeout": 1,
        "socket_timeout": None,
        "retry": Retry(NoBackoff(), 0),
        # Without this, each new connection reads package metadata from the disk.
        "driver_info": DriverInfo(),
    }
    try:
        if "+sentinel" in url.partition(":")[0]:
            return _through_sentinel(url, options)
        return Redis.from_url(url, **options)
    except ValueError:
        # The library's message may quote the URL, password included.
        raise StokerError(f"a Redis URL has the form {_FORMS}") from None


async def execute(redis: Redis, *command: object) -> Any:
    try:
        return await redis.execute_command(*command)  # type: ignore[no-untyped-call]
    except ReadOnlyError:
        # After a failover by DNS or a Service, open connections still lead to the old primary.
        await redis.connection_pool.disconnect(inuse_connections=False)
        raise


async def disconnect(redis: Redis) -> None:
    if isinstance(pool := redis.connection_pool, SentinelConnectionPool):
        for sentinel in pool.sentinel_manager.sentinels:
            await sentinel.aclose()
    await redis.aclose()


def _through_sentinel(url: str, options: dict[str, Any]) -> Redis:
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
    return manager.master_for(service)  # type: ignore[no-any-return]
