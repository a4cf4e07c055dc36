"""Copies full pages to the tiers behind the device, and brings them back.

All but `count` runs in the engine's thread, and never waits for a store.
"""

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from sapwood.cache.fetch import Fetch
from sapwood.cache.prefix_cache import Hit, PageTable, PrefixCache
from sapwood.cache.records import Records
from sapwood.cache.stores.base import Store
from sapwood.cache.stores.memory import MemoryStore
from sapwood.cache.tier import Pages, Tier
from sapwood.cache.tree import Node

MAX_FETCHES = 8
QUICK_ANSWER_S = 0.002  # Most look-ups miss within this, and their request loses no step.
# Pages are copied out while a tier has less than the first of these to write. One that is about to
# be evicted may go up to the second.
USUAL_BACKLOG_BYTES, MAX_BACKLOG_BYTES = 64 << 20, 256 << 20
FLUSH_S = 20
# A stamp is the time of last use, in ticks, less a little for each page before it: a page is of no
# use without those, so it must be dropped first.
TICK_S, DEPTH_S = 10, 1e-4


class Device(Protocol):
    def read_pages(self, page_ids: Sequence[int]) -> Pages: ...
    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None: ...


class Tiers:
    def __init__(
        self,
        cache: PrefixCache,
        device: Device,
        records: Records,
        stores: dict[str, Store],
        seconds_per_token: Callable[[], float],
    ) -> None:
        """`stores` are by name, nearest first."""
        self.tiers = [Tier(name, store, records) for name, store in stores.items()]
        self.seconds_per_token = seconds_per_token
        self._cache, self._device, self._records = cache, device, records
        self._fetches: list[Fetch] = []
        cache.on_evict = self._rescue

    @property
    def has_work(self) -> bool:
        return bool(self._fetches) or any(tier.unsaved for tier in self.tiers)

    def save(self, page_table: PageTable) -> None:
        """Notes that a lease's pages were used: new ones will be written, and others renewed."""
        path = [node for node in page_table.path if len(node.tokens) == self._cache.page_tokens]
        self._last_key(page_table.partition, path)
        now = time.time() // TICK_S * TICK_S
        for tier in self.tiers:
            renewed = []
            for depth, node in enumerate(path if tier.writes.is_usable else ()):
                before, stamp = node.stamps.get(tier.name), now - depth * DEPTH_S
                if before is None or node in tier.unsaved:
                    tier.unsaved[node] = stamp
                elif before != stamp:
                    renewed.append((node, stamp))
                node.stamps[tier.name] = stamp
            if renewed:
                tier.write(renewed, None)

    def fetch(self, partition: Hashable, tokens: Sequence[int], hit: Hit) -> Fetch | None:
        """Starts to read what follows `hit`. None means: ask again later."""
        size, first = self._cache.page_tokens, len(hit.path)
        previous = self._last_key(partition, hit.path)
        key = self._records.next_key(previous, tokens[first * size : (first + 1) * size])
        if len(self._fetches) >= MAX_FETCHES or any(key in each.keys for each in self._fetches):
            return None
        keys = self._keys_after(previous, tokens, first)
        fetch = Fetch(self.tiers, partition, tokens, first, keys, self.seconds_per_token() * size)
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
                    fetch.is_over = not self._restore(fetch, *fetch.arrived.get())
            fetch.is_over = fetch.is_over or fetch.has_ended()
        self._fetches = [fetch for fetch in self._fetches if not fetch.is_over]
        for tier in self.tiers:
            while tier.unsaved and tier.backlog_bytes < USUAL_BACKLOG_BYTES:
                self._send(tier, list(itertools.islice(tier.unsaved, tier.batch_pages)))

    def count(self, partition: Hashable, tokens: Sequence[int]) -> dict[str, int]:
        """How many of the first tokens each tier holds. For any thread."""
        keys = self._keys_after(self._records.root_key(partition), tokens, 0)
        return {x.name: x.count_leading(keys) * self._cache.page_tokens for x in self.tiers}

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

    def _restore(self, fetch: Fetch, tier: Tier, pages: list[memoryview]) -> bool:
        first, fetch.next_page = fetch.next_page, fetch.next_page + len(pages)
        write = self._device.write_pages
        nodes = self._cache.restore(fetch.partition, fetch.tokens, first, pages, write)
        for node in nodes or ():
            node.stamps[tier.name] = 0  # It is there already, and due for renewal.
            fetch.num_restored[tier.name] += len(node.tokens)
        return nodes is not None

    def _rescue(self, node: Node) -> None:
        for tier in self.tiers:
            if node in tier.unsaved and tier.backlog_bytes < MAX_BACKLOG_BYTES:
                self._send(tier, [node])
            tier.unsaved.pop(node, None)

    def _send(self, tier: Tier, nodes: list[Node]) -> None:
        pages = self._device.read_pages([node.page_id for node in nodes])
        tier.write([(node, tier.unsaved.pop(node)) for node in nodes], pages)

    def _last_key(self, partition: Hashable, path: list[Node]) -> bytes:
        """Gives each node of a path of full pages its key."""
        num_known = len(path)
        while num_known and not path[num_known - 1].key:
            num_known -= 1
        key = path[num_known - 1].key if num_known else self._records.root_key(partition)
        for node in path[num_known:]:
            node.key = key = self._records.next_key(key, node.tokens)
        return key

    def _keys_after(self, key: bytes, tokens: Sequence[int], first_page: int) -> list[bytes]:
        size = self._cache.page_tokens
        pages = (tokens[i * size : (i + 1) * size] for i in range(first_page, len(tokens) // size))
        return list(itertools.accumulate(pages, self._records.next_key, initial=key))[1:]
