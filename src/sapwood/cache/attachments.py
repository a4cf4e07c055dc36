"""Counts the users of window rows and snapshots, and orders the idle ones for eviction."""

import heapq
import itertools
from collections.abc import Callable

from sapwood.cache.pool import PagePool
from sapwood.cache.tree import Attachment, Page

Rank = tuple[float, int]  # The lowest is evicted first. The integer breaks ties by age.
FULL_WORTH = 1.0  # Of a full-attention page, which saves recomputing its own tokens.


class Attachments:
    """The eviction queue of window rows and snapshots, in GreedyDual-Size order.

    An entry's *worth* is the pages of tokens that it saves recomputing, for each page that it
    takes. Its rank is that plus the rank last evicted when it was used, so old entries age out.
    """

    def __init__(
        self,
        pool: PagePool,
        worth: Callable[[Attachment], float],
        on_evict: Callable[[Page], None],
    ) -> None:
        self.num_idle_pages = 0
        self.idle: dict[Attachment, Rank] = {}  # The clock and the tick of each last use.
        self._pool, self._worth, self._on_evict = pool, worth, on_evict
        self._clock, self._ticks = 0.0, itertools.count()
        self._heap: list[tuple[float, int, Attachment]] = []  # Items go stale when used again.

    def rank_of_full_page(self) -> Rank:
        """The rank of a full-attention page that falls idle now."""
        return self._clock + FULL_WORTH, next(self._ticks)

    def note_eviction(self, rank: Rank) -> None:
        self._clock = max(self._clock, rank[0])

    def hold(self, entry: Attachment) -> None:
        self._leave_idle(entry)
        entry.num_users += 1

    def release(self, entry: Attachment) -> None:
        """Frees an entry that has lost its last user, unless it is in the tree and has worth."""
        entry.num_users -= 1
        if entry.num_users:
            return
        if entry.node is None or not (worth := self._capped_worth(entry)):
            self.drop(entry)
            return
        self.idle[entry] = clock, tick = self._clock, next(self._ticks)
        self.num_idle_pages += len(entry.page_ids)
        heapq.heappush(self._heap, (clock + worth, tick, entry))
        if len(self._heap) > 2 * len(self.idle) + 64:
            self._heap = sorted(item for item in self._heap if self._is_current(item))

    def touch(self, entry: Attachment) -> None:
        """Counts an entry as used just now."""
        self.hold(entry)
        self.release(entry)

    def drop(self, entry: Attachment) -> None:
        """Takes an entry out of the tree. Its pages are freed now, or by its last user."""
        entry.detach()
        if not entry.num_users:
            self._leave_idle(entry)
            for page in entry.stored:
                self._on_evict(page)
            self._pool.give_back_all(entry.page_ids)

    def evict_below(self, limit: Rank | None) -> bool:
        """Evicts the idle entry of the lowest rank, if that is under `limit`."""
        while self._heap and (limit is None or self._heap[0][:2] < limit):
            priority, tick, entry = item = heapq.heappop(self._heap)
            if not self._is_current(item):
                continue
            # A snapshot saves more once the one before it has gone.
            if (revised := self.idle[entry][0] + self._capped_worth(entry)) > priority:
                heapq.heappush(self._heap, (revised, tick, entry))
                continue
            self.note_eviction((priority, tick))
            self.drop(entry)
            return True
        return False

    def _capped_worth(self, entry: Attachment) -> float:
        """An entry is worth no more than the full-attention pages before it, which it needs."""
        return min(FULL_WORTH, self._worth(entry))

    def _is_current(self, item: tuple[float, int, Attachment]) -> bool:
        _, tick, entry = item
        return entry in self.idle and self.idle[entry][1] == tick

    def _leave_idle(self, entry: Attachment) -> None:
        if self.idle.pop(entry, None):
            self.num_idle_pages -= len(entry.page_ids)
