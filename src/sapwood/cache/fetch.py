"""Reads one prompt's pages from the tiers, in a thread of its own."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from queue import Full, Queue

from sapwood.cache.tier import Tier

MAX_WAIT_S = 1.0  # For any one answer from a store.
MIN_WAIT_S = 0.05
MAX_STALLS = 3  # In a row, of any length.
MAX_BATCHES = 8  # Read, and not yet taken to the device.


class Fetch:
    def __init__(
        self,
        tiers: Sequence[Tier],
        partition: Hashable,
        tokens: Sequence[int],
        first_page: int,
        keys: list[bytes],
        compute_s: float,
    ) -> None:
        """`keys` run from `first_page`, and a page takes `compute_s` to compute."""
        self.partition, self.tokens, self.next_page = partition, tokens, first_page
        self.keys = set(keys)
        self.arrived: Queue[tuple[Tier, list[memoryview]]] = Queue(MAX_BATCHES)
        self.num_restored = Counter[str]()  # Tokens, by tier.
        self.is_read = threading.Event()
        self.is_over = False  # Nobody waits for it any more.
        self._patience_s = max(MIN_WAIT_S, min(MAX_WAIT_S, compute_s * len(keys)))
        self._tier, self._heard_at = tiers[0], time.monotonic()
        arguments = tiers, keys, compute_s
        threading.Thread(
            target=self._read, args=arguments, name="sapwood-fetch", daemon=True
        ).start()

    def has_ended(self) -> bool:
        """All that was found has been taken, or its store has kept it waiting too long."""
        if self.is_read.is_set():
            return self.arrived.empty()
        is_stalled = self.arrived.empty() and time.monotonic() - self._heard_at > self._patience_s
        self._tier.num_stalls += is_stalled
        if is_stalled and (self._patience_s == MAX_WAIT_S or self._tier.num_stalls >= MAX_STALLS):
            self._tier.reads.fail(f"no answer came in {self._patience_s:.2g} s")
        return is_stalled

    def _read(self, tiers: Sequence[Tier], keys: list[bytes], compute_s: float) -> None:
        try:
            for self._tier in tiers:
                for pages in self._tier.read(keys, compute_s):
                    keys = keys[len(pages) :]
                    if not self._hand_over(pages):
                        return
                if not self.is_over:
                    self._tier.num_stalls = 0
        finally:
            self.is_read.set()

    def _hand_over(self, pages: list[memoryview]) -> bool:
        while not self.is_over:
            self._heard_at = time.monotonic()
            try:
                self.arrived.put((self._tier, pages), timeout=MIN_WAIT_S / 2)
                return True
            except Full:
                continue
        return False
