"""Connect to Redis by URL."""

from redis.asyncio import Redis

from stoker.errors import StokerError


def connect(url: str) -> Redis:
    """Nothing is sent until the first command."""
    try:
        return Redis.from_url(url, socket_connect_timeout=1, socket_timeout=None)
    except ValueError:
        # The library's message may quote the URL, password included.
        raise StokerError("a Redis URL has the form redis://[:PASSWORD@]HOST:PORT/DB") from None
