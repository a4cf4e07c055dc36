"""One store behind the device: its writing thread, and whether it is worth using just now."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue

from sapwood.cache.records import Records
from sapwood.cache.stores.base import Store
from sapwood.cache.tree import Page
from sapwood.core.errors import first_line

logger = logging.getLogger(__name__)

PAUSE_S = 10.0  # How long a store is left alone after a fault.
BATCH_BYTES = 8 << 20

PageBytes = Callable[[], Sequence[memoryview]]  # Waits for a copy from the device.


class Health:
    """A circuit breaker: logs a fault once, and keeps work away for a while after each."""

    def __init__(self, what: str) -> None:
        self._what, self._resumes_at, self._is_reported = what, 0.0, False

    @property
    def is_usable(self) -> bool:
        return time.monotonic() >= self._resumes_at

    def fail(self, reason: str) -> None:
        self._resumes_at = time.monotonic() + PAUSE_S
        if not self._is_reported:
            self._is_reported = True
            logger.warning("%s are paused, which costs only speed: %s", self._what, reason)

    def succeed(self) -> None:
        if self._is_reported and self.is_usable:
            self._is_reported = False
            logger.info("%s work again", self._what)


class Tier:
    """A store, with a thread that writes to it and a record of its health."""

    def __init__(self, name: str, store: Store, records: Records) -> None:
        self.name, self.store, self._records = name, store, records
        self.batch_pages = max(1, BATCH_BYTES // records.record_bytes)
        self.reads, self.writes = (
            Health(f"{x} the cache's {name}") for x in ("reads from", "writes to")
        )
        # Pages yet to be copied out, with their stamps. Only the engine's thread sees this.
        self.unsaved: dict[Page, float] = {}
        self.num_stalls = 0  # Fetches in a row that gave up waiting.
        self._num_queued = self._num_written = 0  # Only one thread adds to each count.
        self._has_seen_damage = False
        self._jobs: SimpleQueue[tuple[list[tuple[Page, float]], PageBytes | None] | None] = (
            SimpleQueue()
        )
        self._writer = threading.Thread(target=self._write_all, name=f"sapwood-{name}", daemon=True)
        self._writer.start()

    @property
    def backlog_bytes(self) -> int:
        return (self._num_queued - self._num_written) * self._records.record_bytes

    def write(self, pages: list[tuple[Page, float]], contents: PageBytes | None) -> None:
        """Queues pages, each with its stamp. Without `contents`, only the stamps are renewed."""
        self._num_queued += len(pages) if contents else 0
        self._jobs.put((pages, contents))

    def count_leading(self, keys: Sequence[bytes]) -> int:
        try:
            return self.store.count_leading(keys) if keys and self.reads.is_usable else 0
        except OSError as error:
            self.reads.fail(first_line(error))
            return 0

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        try:
            if keys and self.reads.is_usable:
                return self.store.has(keys)
        except OSError as error:
            self.reads.fail(first_line(error))
        return [False] * len(keys)

    def read(
        self, keys: Sequence[bytes], compute_s: float, records: Records | None = None
    ) -> Iterator[list[memoryview]]:
        """The leading pages, in batches, while they come quicker than `compute_s` each."""
        keys, unpack = keys[: self.count_leading(keys)], (records or self._records).read
        for first in range(0, len(keys), self.batch_pages):
            batch, began = keys[first : first + self.batch_pages], time.monotonic()
            try:
                found = list(map(unpack, batch, stored := self.store.get(batch)))
            except OSError as error:
                return self.reads.fail(first_line(error))
            is_slow = time.monotonic() - began > compute_s * len(batch)
            count = found.index(None) if None in found else len(found)
            yield [page for page in found[:count] if page is not None]
            if count < len(batch):
                return self._note_damage() if stored[count] is not None else None
            if is_slow:
                # One short read may just have met a busy moment.
                is_full = len(batch) == self.batch_pages
                return self.reads.fail("computing is quicker") if is_full else None
            self.reads.succeed()

    def close(self, deadline: float) -> None:
        self._jobs.put(None)
        self._writer.join(max(0, deadline - time.monotonic()))
        if self._writer.is_alive():
            logger.warning("gave up waiting for writes to the cache's %s", self.name)

    def _note_damage(self) -> None:
        if not self._has_seen_damage:
            self._has_seen_damage = True
            logger.warning("a damaged page in the cache's %s is being computed again", self.name)

    def _write_all(self) -> None:
        while job := self._jobs.get():
            pages, contents = job
            saved: set[Page] = set()
            try:
                self._write(pages, contents() if contents else None, saved)
            except Exception as error:  # Whatever the store or the device does, serving goes on.
                self.writes.fail(first_line(error))
            for page, _ in pages:
                if page not in saved:
                    page.stamps.pop(self.name, None)  # Its next use tries again.
            self._num_written += len(pages) if contents else 0
            del job, pages, contents

    def _write(
        self,
        pages: list[tuple[Page, float]],
        contents: Sequence[memoryview] | None,
        saved: set[Page],
    ) -> None:
        for i, (page, stamp) in enumerate(pages):
            if not self.writes.is_usable:
                return
            if contents is not None:
                self.store.put(page.key, self._records.write(page.key, contents[i]), stamp)
                self.writes.succeed()
            if contents is not None or self.store.touch(page.key, stamp):
                saved.add(page)
