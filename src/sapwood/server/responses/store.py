"""Recent responses, in memory. Each holds its whole history, so any can be dropped by itself.

A response is found only with the API key that made it.
"""

import json
import threading
from collections import OrderedDict

from sapwood.core.errors import NotFoundError
from sapwood.server.bodies import Json
from sapwood.server.errors import encode
from sapwood.server.middleware.auth import tenant

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20


class ResponseStore:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()  # Least recently used first.
        self._num_bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: list[Json]) -> None:
        entry, key = encode([response, inputs]), _key(response["id"])
        with self._lock:
            self._num_bytes += len(entry) - len(self._entries.pop(key, b""))
            self._entries[key] = entry
            while self._num_bytes > MAX_BYTES or len(self._entries) > MAX_RESPONSES:
                self._num_bytes -= len(self._entries.popitem(last=False)[1])

    def get(self, response_id: str, param: str) -> tuple[Json, list[Json]]:
        """A response, and all the items that led to it."""
        with self._lock:
            entry = self._take(response_id, param)
            self._entries[_key(response_id)] = entry
        response, inputs = json.loads(entry)
        return response, inputs

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._num_bytes -= len(self._take(response_id, "response_id"))

    def _take(self, response_id: str, param: str) -> bytes:
        if _key(response_id) not in self._entries:
            why = "it was not stored, has not finished, or has been dropped for newer ones"
            raise NotFoundError(f"{param}: there is no response {response_id!r:.80}: {why}", param)
        return self._entries.pop(_key(response_id))


def _key(response_id: str) -> str:
    return f"{tenant.get()} {response_id}"
