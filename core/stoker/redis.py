"""Connect to Redis by URL."""

from redis.asyncio import Redis
from redis.driver_info import DriverInfo

from stoker.errors import StokerError


def connect(url: str) -> Redis:
    """Nothing is sent until the first command."""
    try:
        # Without `driver_info`, each new connection reads package metadata from the disk.
        return Redis.from_url(
            url, socket_connect_timeout=1, socket_timeout=None, driver_info=DriverInfo()
        )
    except ValueError:
        # The library's message may quote the URL, password included.
        raise StokerError("a Redis URL has the form redis://[:PASSWORD@]HOST:PORT/DB") from None
