"""Reads one prompt's pages from the tiers, in a thread of its own."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from queue import Full, Queue
from typing import NamedTuple

from sapwood.cache.group_keys import GroupKeys
from sapwood.cache.page_table import Hit
from sapwood.cache.tier import Tier
from sapwood.cache.ungrouped import UngroupedRecords

MAX_WAIT_S = 1.0  # The longest wait for any one answer from a store.
MIN_WAIT_S = 0.05
MAX_STALLS = 3  # So many stalls in a row, of any length, pause a store.
MAX_BATCHES = 8  # Of pages that have been read and not yet taken to the device.
MAX_CHECKPOINTS_TRIED = 3  # An earlier checkpoint may do in place of a damaged one.


class Arrival(NamedTuple):
    """The next full-attention pages, or with `checkpoint`, all else that a hit there needs."""

    tier: Tier
    pages: list[memoryview]
    checkpoint: int = 0
    is_ungrouped: bool = False  # The tier has these bytes, but not under these pages' keys.


class Fetch:
    """One background read, of whatever the tiers hold past a prompt's hit on the device."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        group_keys: GroupKeys | None,
        partition: Hashable,
        tokens: Sequence[int],
        chain: list[bytes],
        hit: Hit,
        page_tokens: int,
        token_s: float,
    ) -> None:
        """`chain` is the root's key and then each page's. A token takes `token_s` to compute."""
        self.partition, self.tokens, self.next_page = partition, tokens, len(hit.path)
        self.start = hit.num_tokens
        self.keys = set(chain[self.start // page_tokens + 1 :])
        self.arrived: Queue[Arrival] = Queue(MAX_BATCHES)
        self.num_restored = Counter[str]()  # Tokens, by tier.
        self.is_read = threading.Event()
        self.is_over = False  # Nobody waits for it any more.
        self._tiers, self._group_keys, self._chain = tiers, group_keys, chain
        self._page_tokens, self._page_s = page_tokens, token_s * page_tokens
        self._patience_s = max(MIN_WAIT_S, min(MAX_WAIT_S, self._page_s * len(self.keys)))
        self._tier, self._heard_at = tiers[0], time.monotonic()
        threading.Thread(
            target=self._read, args=(self.next_page,), name="sapwood-fetch", daemon=True
        ).start()

    def has_ended(self) -> bool:
        """Whether all that was found has been taken, or a store has taken too long to answer."""
        if self.is_read.is_set():
            return self.arrived.empty()
        is_stalled = self.arrived.empty() and time.monotonic() - self._heard_at > self._patience_s
        self._tier.num_stalls += is_stalled
        if is_stalled and (self._patience_s == MAX_WAIT_S or self._tier.num_stalls >= MAX_STALLS):
            self._tier.reads.fail(f"no answer came in {self._patience_s:.2g} s")
        return is_stalled

    def _read(self, first: int) -> None:
        try:
            if self._group_keys:
                self._read_to_checkpoint(self._group_keys, first)
            else:
                self._read_pages(first, len(self._chain) - 1)
        finally:
            self.is_read.set()

    def _read_pages(self, first: int, end: int) -> int:
        """Reads full-attention pages, and returns the index of the first that it could not."""
        for tier in self._each_tier():
            for pages in tier.read(self._chain[first + 1 : end + 1], self._page_s):
                if not self._hand_over(Arrival(tier, pages)):
                    return first
                first += len(pages)
        return first

    def _read_to_checkpoint(self, group_keys: GroupKeys, first: int) -> None:
        """Reads only as far as the last position that a sequence can resume from."""
        size, end = self._page_tokens, first
        for tier in self._each_tier():
            end += tier.count_leading(self._chain[end + 1 :])
        position, tier = self._last_stored(group_keys, (end + 1) * size - 1)
        if group_keys.ungrouped and self._read_ungrouped(group_keys.ungrouped, first, position):
            return
        for _ in range(MAX_CHECKPOINTS_TRIED):
            if not position or self.is_over:
                return
            first = self._read_pages(first, position // size)
            if first >= position // size and self._read_checkpoint(group_keys, tier, position):
                return
            position, tier = self._last_stored(group_keys, min(position, (first + 1) * size) - 1)

    def _read_checkpoint(self, group_keys: GroupKeys, tier: Tier, position: int) -> bool:
        """Half a checkpoint is of no use, so a batch may take as long as the whole one saves."""
        keys = group_keys.needed_at(self._chain, self.tokens, position)
        saved_s = self._page_s * (position - self.start) / self._page_tokens
        self._tier, pages = tier, list[memoryview]()
        for first in range(0, len(keys), tier.batch_pages):
            batch = keys[first : first + tier.batch_pages]
            pages += [page for some in tier.read(batch, saved_s / len(batch)) for page in some]
            self._heard_at = time.monotonic()
            if self.is_over or len(pages) < first + len(batch):
                return False
        return self._hand_over(Arrival(tier, pages, position))

    def _read_ungrouped(self, ungrouped: UngroupedRecords, first: int, to_beat: int) -> bool:
        """Reads ungrouped records. False if no tier's reach past the position `to_beat`."""
        for tier in self._each_tier():
            keys = ungrouped.stored_keys(tier, self.partition, self.tokens)
            if len(keys) * self._page_tokens > max(self.start, to_beat):
                for pages, position in ungrouped.read(tier, keys, first, self._page_s):
                    if not self._hand_over(Arrival(tier, pages, position, is_ungrouped=True)):
                        break
                return True
        return False

    def _last_stored(self, group_keys: GroupKeys, limit: int) -> tuple[int, Tier]:
        """The last stored checkpoint up to `limit`, or 0. The nearest tier wins a tie."""
        chain, tokens = self._chain[: limit // self._page_tokens + 1], self.tokens[:limit]
        best = 0, self._tiers[0]
        for tier in self._each_tier():
            if position := group_keys.last_stored(
                tier.has, chain, tokens, max(self.start, best[0])
            ):
                best = position, tier
        return best

    def _each_tier(self) -> Iterator[Tier]:
        """Notes which tier is being asked, so that a stall is blamed on that one."""
        for tier in self._tiers:
            self._tier, self._heard_at = tier, time.monotonic()
            yield tier
            if not self.is_over:
                tier.num_stalls = 0

    def _hand_over(self, arrival: Arrival) -> bool:
        while not self.is_over:
            self._heard_at = time.monotonic()
            try:
                self.arrived.put(arrival, timeout=MIN_WAIT_S / 2)
                return True
            except Full:
                continue
        return False
