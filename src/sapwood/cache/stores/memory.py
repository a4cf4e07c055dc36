"""Pages in this process's memory, behind a GPU's."""

import threading
from collections.abc import Sequence

KEPT_SHARE = 0.9  # Of its size, after it has filled: each trimming sorts all that it holds.


class MemoryStore:
    """A `Store` in a dict."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._records: dict[bytes, bytes] = {}
        self._stamps: dict[bytes, float] = {}
        self._lock = threading.Lock()

    def count_leading(self, keys: Sequence[bytes]) -> int:
        return next((i for i, key in enumerate(keys) if key not in self._records), len(keys))

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [key in self._records for key in keys]

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._records.get(key) for key in keys]

    def put(self, key: bytes, record: bytes, stamp: float) -> None:
        with self._lock:
            self._num_bytes += len(record) - len(self._records.get(key, b""))
            self._records[key], self._stamps[key] = record, stamp
            if self._num_bytes > self._max_bytes:
                self._trim(KEPT_SHARE * self._max_bytes)

    def touch(self, key: bytes, stamp: float) -> bool:
        with self._lock:
            if is_here := key in self._records:
                self._stamps[key] = stamp
        return is_here

    def clear(self) -> None:
        with self._lock:
            self._trim(0)

    def _trim(self, num_bytes: float) -> None:
        for key in sorted(self._stamps, key=self._stamps.__getitem__):
            if self._num_bytes <= num_bytes:
                return
            self._num_bytes -= len(self._records.pop(key))
            del self._stamps[key]
