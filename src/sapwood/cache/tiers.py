"""Copies full pages to the tiers behind the device, and brings them back.

All but `count` runs in the engine's thread. While serving, that thread waits for a store only in
`fetch`, for at most `QUICK_ANSWER_S`.
"""

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from sapwood.cache.fetch import Arrival, Fetch
from sapwood.cache.group_keys import GroupKeys
from sapwood.cache.hybrid_cache import HybridCache
from sapwood.cache.page_table import CachedTokens, Hit, PageTable
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.records import Records
from sapwood.cache.stores.base import Store
from sapwood.cache.stores.memory import MemoryStore
from sapwood.cache.tier import PageBytes, Tier
from sapwood.cache.tree import Attachment, Node, Page
from sapwood.cache.ungrouped import UngroupedRecords

MAX_FETCHES = 8
QUICK_ANSWER_S = 0.002  # Most misses are known within this time, so their requests lose no step.
# Pages are copied out while a tier has less than the first of these to write. One that is about to
# be evicted may go up to the second.
USUAL_BACKLOG_BYTES, MAX_BACKLOG_BYTES = 64 << 20, 256 << 20
FLUSH_S = 20  # The longest wait for pending writes, at shutdown.
# A full store drops the pages with the lowest stamps. A page's stamp is the time of its last use,
# rounded down to a tick, less a little for each page before it, without which it is of no use.
TICK_S, DEPTH_S = 10, 1e-4


class Device(Protocol):
    """The part of an executor that copies pages out and in."""

    def read_pages(self, page_ids: Sequence[int]) -> PageBytes: ...
    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None: ...


class Tiers:
    """All of a cache's tiers: decides what is written to them, and takes in what is fetched."""

    def __init__(
        self,
        cache: PrefixCache,
        device: Device,
        records: Records,
        stores: dict[str, Store],
        seconds_per_token: Callable[[], float],
        ungrouped: UngroupedRecords | None = None,
    ) -> None:
        """`stores` are by name, nearest first. `seconds_per_token` gives the cost of computing."""
        self.tiers = [Tier(name, store, records) for name, store in stores.items()]
        self.seconds_per_token = seconds_per_token
        self._cache, self._device, self._records = cache, device, records
        self._group_keys: GroupKeys | None = None
        if isinstance(cache, HybridCache):
            self._group_keys = GroupKeys(cache.sizes, ungrouped)
        self._fetches: list[Fetch] = []
        cache.on_evict = self._rescue

    @property
    def has_work(self) -> bool:
        return bool(self._fetches) or any(tier.unsaved for tier in self.tiers)

    def save(self, table: PageTable) -> None:
        """Notes that a table's pages were used: new ones will be written, and others renewed."""
        size = self._cache.page_tokens
        path = [node for node in table.path if len(node.tokens) == size]
        self._chain(table.partition, path)
        used: list[tuple[int, Page]] = list(enumerate(path))
        if entries := self._cache.kept(table):
            depths = {node: depth for depth, node in enumerate(path)}
            for entry in entries:
                if entry.node in depths:
                    used += [(depths[entry.node] + 1, page) for page in self._stored(entry)]
        now = time.time() // TICK_S * TICK_S
        for tier in self.tiers:
            renewed = []
            for depth, page in used if tier.writes.is_usable else ():
                before, stamp = page.stamps.get(tier.name), now - depth * DEPTH_S
                if before is None or page in tier.unsaved:
                    tier.unsaved[page] = stamp
                elif before != stamp:
                    renewed.append((page, stamp))
                page.stamps[tier.name] = stamp
            if renewed:
                tier.write(renewed, None)

    def fetch(self, partition: Hashable, tokens: Sequence[int], hit: Hit) -> Fetch | None:
        """Starts to read what follows `hit`. None if it must wait for other fetches to end."""
        size, chain = self._cache.page_tokens, self._chain(partition, hit.path)
        first = hit.num_tokens // size
        key = self._records.next_key(chain[first], tokens[first * size : (first + 1) * size])
        if len(self._fetches) >= MAX_FETCHES or any(key in each.keys for each in self._fetches):
            return None
        chain, token_s = self._records.extend(chain, tokens, size), self.seconds_per_token()
        fetch = Fetch(self.tiers, self._group_keys, partition, tokens, chain, hit, size, token_s)
        if fetch.is_read.wait(QUICK_ANSWER_S) and fetch.arrived.empty():
            fetch.is_over = True
        else:
            self._fetches.append(fetch)
        return fetch

    def advance(self) -> None:
        """Between steps: takes in what has been read, and sends out some of what is unsaved."""
        for fetch in self._fetches:
            for _ in range(fetch.arrived.qsize()):
                if not fetch.is_over:
                    fetch.is_over = not self._restore(fetch, fetch.arrived.get())
            fetch.is_over = fetch.is_over or fetch.has_ended()
        self._fetches = [fetch for fetch in self._fetches if not fetch.is_over]
        for tier in self.tiers:
            while tier.unsaved and tier.backlog_bytes < USUAL_BACKLOG_BYTES:
                self._send(tier, list(itertools.islice(tier.unsaved, tier.batch_pages)))

    def count(self, partition: Hashable, tokens: Sequence[int]) -> dict[str, CachedTokens]:
        """How many of the first tokens each tier holds. For any thread."""
        size, counts = self._cache.page_tokens, {}
        chain = self._records.extend([self._records.root_key(partition)], tokens, size)
        for tier in self.tiers:
            num_pages = tier.count_leading(chain[1:])
            usable = matched = num_pages * size
            if self._group_keys:
                usable = self._group_keys.last_stored(tier.has, chain[: num_pages + 1], tokens, 0)
                if ungrouped := self._group_keys.ungrouped:
                    usable = max(usable, len(ungrouped.stored_keys(tier, partition, tokens)) * size)
            counts[tier.name] = CachedTokens(usable, max(usable, matched))
        return counts

    def clear_memory(self) -> None:
        for tier in self.tiers:
            if isinstance(tier.store, MemoryStore):
                tier.store.clear()

    def close(self, *, flushes: bool) -> None:
        deadline = time.monotonic() + FLUSH_S
        for fetch in self._fetches:
            fetch.is_over = True
        while flushes and self.has_work and time.monotonic() < deadline:
            self.advance()
            time.sleep(0.001)
        for tier in self.tiers:
            tier.close(deadline)

    def _restore(self, fetch: Fetch, arrival: Arrival) -> bool:
        """Puts fetched pages in the cache. False if it has no place for them."""
        tier, pages, checkpoint, is_ungrouped = arrival
        cache, write = self._cache, self._device.write_pages
        if checkpoint:
            assert isinstance(cache, HybridCache)
            entries = cache.restore_checkpoint(
                fetch.partition, fetch.tokens, checkpoint, lambda page_ids: write(page_ids, pages)
            )
            if entries is None:
                return False
            self._chain(
                fetch.partition, cache.match(fetch.partition, fetch.tokens, checkpoint).path
            )
            restored = [page for entry in entries for page in self._stored(entry)]
            fetch.num_restored[tier.name] = checkpoint - fetch.start
        else:
            first, fetch.next_page = fetch.next_page, fetch.next_page + len(pages)
            if (nodes := cache.restore(fetch.partition, fetch.tokens, first, pages, write)) is None:
                return False
            restored = list(nodes)
            if nodes and not self._group_keys:
                fetch.num_restored[tier.name] += len(nodes) * cache.page_tokens
        for page in () if is_ungrouped else restored:
            page.stamps[tier.name] = 0  # The tier has it already, and it is due for renewal.
        return True

    def _stored(self, entry: Attachment) -> list[Page]:
        """An attachment's pages, with their keys. Its node must have its own key."""
        if not entry.stored:
            assert entry.node is not None and self._group_keys is not None
            group_keys, key, page_ids = self._group_keys, entry.node.key, entry.page_ids
            if entry.tail is None:
                keys = group_keys.row(key)
            else:  # Only a marker's presence counts, so any page will do as its content.
                keys = [*group_keys.snapshot(key, entry.tail), group_keys.marker(key)]
                page_ids = [*page_ids, page_ids[0]]
            entry.stored = [Page(page_id=x, key=y) for x, y in zip(page_ids, keys, strict=True)]
        return entry.stored

    def _rescue(self, page: Page) -> None:
        """Copies out a page that is about to be evicted, if a tier has yet to get it."""
        for tier in self.tiers:
            if page in tier.unsaved and tier.backlog_bytes < MAX_BACKLOG_BYTES:
                self._send(tier, [page])
            tier.unsaved.pop(page, None)

    def _send(self, tier: Tier, pages: list[Page]) -> None:
        contents = self._device.read_pages([page.page_id for page in pages])
        tier.write([(page, tier.unsaved.pop(page)) for page in pages], contents)

    def _chain(self, partition: Hashable, path: list[Node]) -> list[bytes]:
        """The root's key, then those of a path of whole pages, which its nodes keep."""
        chain = [self._records.root_key(partition)]
        for node in path:
            node.key = node.key or self._records.next_key(chain[-1], node.tokens)
            chain.append(node.key)
        return chain
