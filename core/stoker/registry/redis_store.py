"""The registry in Redis: a hash of records, and a stream that says which ones changed.

The stream's first entry begins an epoch. A reader whose last entry is no longer there knows that
Redis was wiped, or went back to an older snapshot, and reads everything again.
"""

import asyncio
from collections.abc import Mapping
from hashlib import sha1
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError, ResponseError

from stoker.errors import first_line
from stoker.registry.store import Changes, UnavailableError
from stoker.runtime.redis import disconnect, execute

_KEYS = _RECORDS, _LOG, _HOLD = [
    f"stoker:registry:v1:{name}" for name in ("records", "log", "hold")
]
_SILENCE_SECONDS = 3
_PAGE = 500
# For this long after a loss, or after the last record put back, only restoring may write.
_HOLD_MS = 1500

_BEGIN = f"""
local last = redis.call('XREVRANGE', KEYS[2], '+', '-', 'COUNT', 1)[1]
if last then return last[1] end
redis.call('SET', KEYS[3], '', 'PX', {_HOLD_MS})
return redis.call('XADD', KEYS[2], '*', 'key', '')
"""
_SWAP = f"""
if not redis.call('XRANGE', KEYS[2], ARGV[1], ARGV[1])[1] then return 0 end
if ARGV[2] == '1' then
  redis.call('SET', KEYS[3], '', 'PX', {_HOLD_MS})
elseif redis.call('EXISTS', KEYS[3]) == 1 then
  return 0
end
for at = 3, #ARGV, 3 do
  if redis.sha1hex(redis.call('HGET', KEYS[1], ARGV[at]) or '') ~= ARGV[at + 1] then return 0 end
end
for at = 3, #ARGV, 3 do
  redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 2])
  redis.call('XADD', KEYS[2], 'MAXLEN', '~', 20000, '*', 'key', ARGV[at])
end
return 1
"""


class RedisStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._cursor = b"0-1"

    async def changes(self, whole: bool) -> Changes:
        if not whole:
            entries = await self._call("XRANGE", _LOG, self._cursor, "+")
            if entries and entries[0][0] == self._cursor:
                keys = list({fields[b"key"] for _, fields in entries[1:]})
                values = await self._call("HMGET", _RECORDS, *keys) if keys else []
                self._cursor = entries[-1][0]
                pairs = zip(keys, values, strict=True)
                return Changes({key.decode(): value for key, value in pairs if value}, False)
        cursor = await self._call("EVAL", _BEGIN, len(_KEYS), *_KEYS)
        records: dict[str, bytes] = {}
        place = 0
        while True:
            place, page = await self._call("HSCAN", _RECORDS, place, "COUNT", _PAGE)
            records |= {key.decode(errors="replace"): value for key, value in page.items()}
            if not place:
                self._cursor = cursor
                return Changes(records, True)

    async def swap(self, records: Mapping[str, tuple[bytes, bytes]], restoring: bool) -> bool:
        words = [
            word
            for key, (old, new) in records.items()
            for word in (key, sha1(old, usedforsecurity=False).hexdigest(), new)
        ]
        return bool(
            await self._call(
                "EVAL", _SWAP, len(_KEYS), *_KEYS, self._cursor, int(restoring), *words
            )
        )

    async def close(self) -> None:
        await disconnect(self._redis)

    async def _call(self, *command: object) -> Any:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return await execute(self._redis, *command)
        except ResponseError as error:
            raise UnavailableError(f"Redis refuses: {first_line(error)[:200]}") from None
        except (RedisError, OSError) as error:
            raise UnavailableError(f"Redis is away ({type(error).__name__})") from None
