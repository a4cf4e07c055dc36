"""Bounds the requests that the server holds. Only the event loop uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sapwood.core.errors import BusyError


class Gate:
    def __init__(self, max_waiting: int, count_places: Callable[[], int]) -> None:
        """`count_places` says how many can run at once just now."""
        self.num_inside = self.num_refused = 0
        self._max_waiting, self._count_places = max_waiting, count_places

    @contextmanager
    def holding(self, count: int, num_held: int = 0) -> Iterator[None]:
        """Of `count`, the caller has `num_held` already. They pass whole if there is any room."""
        if count > num_held and self.num_inside - num_held >= self._room():
            self.num_refused += 1
            raise BusyError(f"the queue is full ({self._max_waiting} may wait); try again soon")
        self.num_inside += count - num_held
        try:
            yield
        finally:
            self.num_inside -= count - num_held

    def _room(self) -> int:
        return self._max_waiting + self._count_places()
