"""Recent responses, in memory. Each holds its whole history, so any can be dropped by itself.

A response is found only with the API key that made it.
"""

import threading
import uuid
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from sapwood.core.errors import NotFoundError
from sapwood.server.middleware.auth import tenant

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20
OWNER_CHARS = 8  # The length of Serve's name for a replica.


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


def owner_of(response_id: str) -> str:
    return response_id.removeprefix("resp_")[:OWNER_CHARS]


class StoredResponse(NamedTuple):
    """A finished response in three pieces of JSON, so that a request parses only what it needs."""

    response: bytes
    inputs: bytes  # All the items that led to it.
    outputs: bytes  # Its own items, without their logprobs.


class ResponseStore:
    """Holds responses by id. When full, the key that holds most loses its least recently used."""

    def __init__(self) -> None:
        self._entries = defaultdict[str, OrderedDict[str, StoredResponse]](OrderedDict)
        self._num_bytes = Counter[str]()  # By tenant.
        self._lock = threading.Lock()
        self.owner = ""  # A replica's name. It begins each id, so that any router can find it.

    def new_key(self) -> str:
        """What a response's id shares with those of its items."""
        return self.owner + uuid.uuid4().hex[len(self.owner) :]

    def put(self, response_id: str, entry: StoredResponse) -> None:
        with self._lock:
            self._entries[tenant.get()][response_id] = entry
            self._num_bytes[tenant.get()] += sum(map(len, entry))
            while self._num_bytes.total() > MAX_BYTES:
                self._evict(self._num_bytes)
            while (counts := self._counts()).total() > MAX_RESPONSES:
                self._evict(counts)

    def get(self, response_id: str, param: str) -> StoredResponse:
        with self._lock:
            entries = self._holding(response_id, param)
            entries.move_to_end(response_id)
            return entries[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            entry = self._holding(response_id, "response_id").pop(response_id)
            self._num_bytes[tenant.get()] -= sum(map(len, entry))

    def _holding(self, response_id: str, param: str) -> OrderedDict[str, StoredResponse]:
        if response_id not in (entries := self._entries[tenant.get()]):
            why = "it was not stored, has not finished, or has been dropped for newer ones"
            raise NotFoundError(f"{param}: there is no response {response_id!r:.80}: {why}", param)
        return entries

    def _counts(self) -> Counter[str]:
        return Counter({owner: len(entries) for owner, entries in self._entries.items()})

    def _evict(self, holdings: Counter[str]) -> None:
        [(owner, _)] = holdings.most_common(1)
        self._num_bytes[owner] -= sum(map(len, self._entries[owner].popitem(last=False)[1]))
