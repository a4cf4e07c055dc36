"""What a store must do."""

from collections.abc import Sequence
from typing import Protocol


class Store(Protocol):
    """Holds records by key. Any call may raise OSError, and may come from any thread.

    Each record has a stamp. When a store is full, it drops those with the lowest.
    """

    def count_leading(self, keys: Sequence[bytes]) -> int:
        """How many of these keys the store has, up to the first that it lacks."""

    def has(self, keys: Sequence[bytes]) -> list[bool]: ...

    def get(self, keys: Sequence[bytes]) -> Sequence[bytes | None]: ...

    def put(self, key: bytes, record: bytes, stamp: float) -> None: ...

    def touch(self, key: bytes, stamp: float) -> bool:
        """Gives a record a new stamp. False if there is no such record."""
