"""Bounds the requests that the server holds. Only the event loop uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sapwood.core.errors import BusyError


class QueueLimit:
    """Counts the requests inside the server, and refuses more once the queue is full."""

    def __init__(self, max_waiting: int, count_places: Callable[[], int]) -> None:
        """`count_places` says how many requests can run at once just now."""
        self.num_inside = self.num_refused = 0
        self._max_waiting, self._count_places = max_waiting, count_places

    @contextmanager
    def holding(self, count: int, num_held: int = 0) -> Iterator[Callable[[], None]]:
        """Holds places for `count` requests, all or none. The caller has `num_held` already.

        Yields a way to give one place back early.
        """
        num_own, room = count - num_held, self._max_waiting + self._count_places()
        if num_own and self.num_inside - num_held >= room:
            self.num_refused += 1
            raise BusyError(f"the queue is full ({self._max_waiting} may wait); try again soon")

        def give_back(most: int = 1) -> None:
            nonlocal num_own
            self.num_inside -= min(most, num_own)
            num_own -= min(most, num_own)

        self.num_inside += num_own
        try:
            yield give_back
        finally:
            give_back(num_own)
