"""Pages in Redis or Valkey. A ledger beside them holds their stamps and sizes, for all servers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sapwood.cache.records import VERSION
from sapwood.core.errors import first_line

PREFIX = f"sapwood:v{VERSION}:"
TIMEOUT_S = 5
# Enters a page in the ledger, and drops the oldest pages while the total is over the limit. Redis
# may drop any key by its own policy, so nothing here counts on a key being there.
ENTER = """
local page, stamps, sizes, total = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
if redis.call('EXISTS', stamps, sizes, total) < 3 then redis.call('DEL', stamps, sizes, total) end
local before = tonumber(redis.call('HGET', sizes, page) or 0)
redis.call('HSET', sizes, page, ARGV[2])
redis.call('ZADD', stamps, ARGV[1], page)
local used = redis.call('INCRBY', total, tonumber(ARGV[2]) - before)
while used > tonumber(ARGV[3]) do
  local oldest = redis.call('ZPOPMIN', stamps)[1]
  if not oldest then break end
  used = redis.call('DECRBY', total, redis.call('HGET', sizes, oldest) or 0)
  redis.call('HDEL', sizes, oldest)
  redis.call('UNLINK', oldest)
end
"""


class RedisStore:
    """A `Store` with a Redis key for each record."""

    def __init__(self, url: str, max_bytes: int) -> None:
        """Does not connect: a store that is down at start-up only costs speed."""
        self._max_bytes = max_bytes
        self._client = redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), 1),  # Once, for a connection that has gone stale.
        )

    def count_leading(self, keys: Sequence[bytes]) -> int:
        for some in (keys[:1], keys):  # Most look-ups miss at once.
            if not all(found := self.has(some)):
                return found.index(False)
        return len(keys)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        with self._pipeline() as (commands, replies):
            for key in keys:
                commands.exists(_name(key))
        return [bool(reply) for reply in replies]

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._pipeline() as (commands, replies):
            commands.mget(map(_name, keys))
        return list(replies[0])

    def put(self, key: bytes, record: bytes, stamp: float) -> None:
        ledger = [f"{PREFIX}{name}" for name in ("stamps", "sizes", "total")]
        with self._pipeline(atomic=True) as (commands, _):
            commands.set(_name(key), record)
            commands.eval(ENTER, 4, _name(key), *ledger, stamp, len(record), self._max_bytes)

    def touch(self, key: bytes, stamp: float) -> bool:
        with self._pipeline() as (commands, replies):
            commands.touch(_name(key))
            commands.zadd(f"{PREFIX}stamps", {_name(key): stamp}, xx=True)
        return bool(replies[0])

    @contextmanager
    def _pipeline(self, *, atomic: bool = False) -> Iterator[tuple[Any, list[Any]]]:
        """The replies arrive as the block ends."""
        replies: list[Any] = []
        try:
            with self._client.pipeline(transaction=atomic) as commands:
                yield commands, replies
                replies += commands.execute()
        except redis.RedisError as error:
            # A pipeline's error quotes its command, page and all.
            raise OSError(first_line(str(error).rpartition("caused error: ")[2])) from None


def _name(key: bytes) -> str:
    return PREFIX + key.hex()
