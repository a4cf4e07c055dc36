"""Lends pages to requests, and keeps what they computed until the pages are needed."""

import sys
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence

from sapwood.cache.page_table import Hit, PageTable
from sapwood.cache.pool import PagePool
from sapwood.cache.retention import Pin, Pins
from sapwood.cache.tree import Attachment, Node, Page
from sapwood.core.batch import Chunk, SampledToken


class PrefixCache:
    """The cache of a model whose layers all attend to every token. `HybridCache` has the rest.

    A `partition` is whatever besides the tokens decides a page's content, or who may see it.
    """

    max_chunk_tokens = sys.maxsize
    follows_steps = False  # Whether every chunk needs `prepare`, `advance` and `publish`.
    checkpoint_tokens = 0  # What keeping a checkpoint costs, in tokens; 0 if hits need none.

    def __init__(
        self,
        num_pages: int,
        page_tokens: int,
        copy_page: Callable[[int, int], None],
        *,
        enabled: bool = True,
    ) -> None:
        self.num_pages, self.page_tokens = num_pages, page_tokens
        self.enabled = enabled
        self.on_evict: Callable[[Page], None] = lambda page: None  # The page is still intact.
        self._pool = PagePool(num_pages)
        self._copy_page = copy_page
        self._roots: dict[Hashable, Node] = {}
        self._partitions: dict[Node, Hashable] = {}
        # Oldest first. A table lets go from its end, so a node always precedes its parent.
        self._idle: OrderedDict[Node, tuple[float, int]] = OrderedDict()
        self._idle_rank = (0.0, 0)  # For `HybridCache`, which weighs nodes against attachments.
        self._pins = Pins(num_pages)
        self._only_pinned: set[Node] = set()  # Held by pins, and by no request.

    @property
    def num_available(self) -> int:
        return self._pool.num_free + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of pages that requests hold."""
        num_pinned = len(self._only_pinned) + self._pins.num_attached_pages
        return 1 - (self.num_available + num_pinned) / self.num_pages

    def match(
        self, partition: Hashable, tokens: Sequence[int], limit: int, hit: Hit | None = None
    ) -> Hit:
        """The longest cached beginning of tokens[:limit]. An earlier `hit` is updated in place."""
        return self._match_pages(partition, tokens, limit, hit)

    def has_room(self, hit: Hit, num_tokens: int, spare: int = 0) -> bool:
        """Whether admitting a sequence would leave a page of each group for `spare` others."""
        return self._has_room_after(hit.path, num_tokens, spare)

    def acquire(
        self, partition: Hashable, hit: Hit, num_tokens: int, spare: int
    ) -> PageTable | None:
        """Pages for `num_tokens` that begin with a fresh `hit`, if it `has_room`."""
        if not self._make_room(hit, num_tokens, spare):
            return None
        table = self._share(partition, hit.path)
        if hit.partial is not None:
            if hit.partial in self._idle:
                self._idle.move_to_end(hit.partial)
            table.page_ids += self._copy_pages([hit.partial.page_id])
        self.grow(table, num_tokens)
        return table

    def grow(self, table: PageTable, num_tokens: int, start: int = 0) -> bool:
        """Makes room for `num_tokens`, and for a chunk of them that begins at `start`."""
        if num_tokens <= len(table.page_ids) * self.page_tokens:
            return True
        num_new = self._num_pages_for(num_tokens) - len(table.page_ids)
        if not self._make_available(num_new):
            return False
        table.page_ids += self._take_pages(num_new)
        return True

    def grow_for_draft(self, table: PageTable, num_tokens: int, start: int, length: int) -> bool:
        """As `grow`, where the last `length` tokens are a draft."""
        return self.grow(table, num_tokens)

    def prepare(self, table: PageTable, chunk: Chunk, settled: int) -> None:
        """Gives a chunk its other groups' pages. The next will start at or after `settled`."""

    def advance(self, table: PageTable) -> None:
        """The prepared chunk has been launched. `publish` follows when it comes back."""

    def publish(self, table: PageTable, tokens: Sequence[int], num_computed: int) -> None:
        """Offers tokens[:num_computed] to other requests."""
        if not self.enabled:
            return
        scores, num_computed = None, min(num_computed, table.max_published)
        if self._ends_in_partial_page(table):
            last, start = table.path[-1], (len(table.path) - 1) * self.page_tokens
            is_only_child = last.parent is not None and len(last.parent.children) == 1
            if is_only_child and start < num_computed < start + self.page_tokens:
                last.tokens = tuple(tokens[start:num_computed])  # Most steps of decoding.
                return
            scores = last.scores
            self._detach(table.path.pop())
        for index in range(len(table.path), self._num_pages_for(num_computed)):
            start = index * self.page_tokens
            content = tuple(tokens[start : min(num_computed, start + self.page_tokens)])
            parent = table.path[-1] if table.path else self._root(table.partition)
            node, length = parent.closest_child(content)
            if node is not None and length == self.page_tokens:
                # Same tokens, same bits: one copy is enough.
                self._pool.give_back(table.page_ids[index])
                table.page_ids[index] = node.page_id
            else:
                node = parent.add_child(content, table.page_ids[index])
            node.offer_scores(scores)
            scores = None
            self._hold(table, node)

    def annotate(
        self, table: PageTable, scores: Sequence[SampledToken], start: int, depth: int
    ) -> None:
        """Keeps the scores of published tokens from `start` on. scores[i] is token i + 1's."""
        size = self.page_tokens
        for index, node in enumerate(table.path[start // size :], start // size):
            positions = range(index * size, min(index * size + len(node.tokens), len(scores) + 1))
            if positions:
                node.offer_scores(([scores[i - 1] if i else None for i in positions], depth))

    def scores(self, hit: Hit, start: int, depth: int) -> list[SampledToken]:
        """The prompt logprobs kept for a hit's tokens from `start` on, each listing `depth`."""
        found = []
        for position in range(start, hit.num_matched):
            index, offset = divmod(position, self.page_tokens)
            node = hit.path[index] if index < len(hit.path) else hit.partial
            kept, kept_depth = (node and node.scores) or ([], 0)
            if kept_depth < depth or offset >= len(kept) or (sampled := kept[offset]) is None:
                break
            found.append(
                sampled if kept_depth == depth else sampled._replace(top=sampled.top[:depth])
            )
        return found

    def restore(
        self,
        partition: Hashable,
        tokens: Sequence[int],
        first: int,
        pages: Sequence[memoryview],
        write: Callable[[Sequence[int], Sequence[memoryview]], None],
    ) -> list[Node] | None:
        """Takes in whole pages from page `first` on. None if that has no parent, or no room."""
        end = (first + len(pages)) * self.page_tokens
        path = self._match_pages(partition, tokens, end, None).path
        if len(path) < first or not self._has_room_after(path, end, 0):
            return None
        table = self._share(partition, path)
        if missing := self._take_pages(first + len(pages) - len(path)):
            write(missing, pages[len(path) - first :])
        table.page_ids += missing
        PrefixCache.publish(self, table, tokens, end)
        self._release_pages(table)
        return table.path[len(path) :]

    def clear(self) -> None:
        """Forgets all that no sequence holds."""
        self._end_pins(self._pins.all())
        while self._idle:
            self._evict()

    def release(self, table: PageTable) -> None:
        self._retain(table)
        self._release_pages(table)

    def kept(self, table: PageTable) -> list[Attachment]:
        """The rows and the snapshots that hits at a sequence's checkpoints would use."""
        return []

    def audit(self, page_tables: Iterable[PageTable]) -> None:
        """Asserts that every page is in exactly one place, given all the tables that are out."""
        tables = list(page_tables)
        nodes = [node for root in self._roots.values() for node in root.descendants()]
        private = [page for table in tables for page in table.page_ids[len(table.path) :]]
        everywhere = self._pool.free_ids() + [node.page_id for node in nodes] + private
        assert sorted(everywhere + self._other_pages(tables, nodes)) == list(range(self.num_pages))
        paths = [x.path for x in tables] + [x.path for x in self._pins.all()]
        users = Counter(node for path in paths for node in path)
        assert self._only_pinned == {x for x in users if users[x] == self._pins.holds[x]}
        assert all(node.num_users == users[node] for node in nodes)
        assert set(self._idle) == {node for node in nodes if node.num_users == 0}
        assert all(root.children for root in self._roots.values())

    def _other_pages(self, tables: Sequence[PageTable], nodes: Iterable[Node]) -> list[int]:
        """For the audit: the pages of groups other than the full-attention one."""
        return []

    def _match_pages(
        self, partition: Hashable, tokens: Sequence[int], limit: int, hit: Hit | None
    ) -> Hit:
        hit = hit or Hit()
        del hit.path[limit // self.page_tokens :]
        while hit.path and hit.path[-1].parent is None:  # Evicted, which leaves are first.
            hit.path.pop()
        hit.partial, num_tokens = None, len(hit.path) * self.page_tokens
        node = hit.path[-1] if hit.path else self._roots.get(partition)
        while node is not None and num_tokens < limit:
            end = min(limit, num_tokens + self.page_tokens)
            node, length = node.closest_child(tuple(tokens[num_tokens:end]))
            num_tokens += length
            if node is None or length < self.page_tokens:
                hit.partial = node
                break
            hit.path.append(node)
        hit.num_tokens = hit.num_matched = num_tokens
        return hit

    def _has_room_after(self, path: Sequence[Node], num_tokens: int, num_extra: int) -> bool:
        num_needed = self._num_pages_for(num_tokens) - len(path) + num_extra
        return (
            num_needed + len(path) <= self.num_available
            or num_needed + sum(node in self._idle for node in path) <= self.num_available
        )

    def _make_room(self, hit: Hit, num_tokens: int, spare: int) -> bool:
        """A new sequence waits for running ones to end, but never for a pin to."""
        self._end_pins(self._pins.expired(time.monotonic()))
        while not self.has_room(hit, num_tokens, spare):
            if spare or not (pin := self._pins.first_to_end()):
                return False
            self._end_pins([pin])
        return True

    def _make_available(self, num_pages: int) -> bool:
        """For a running sequence: a pin never causes a preemption."""
        while num_pages > self.num_available:
            if not (pin := self._pins.first_to_end()):
                return False
            self._end_pins([pin])
        return True

    def _retain(self, table: PageTable) -> None:
        """Pins what a sequence's hints ask for, before the sequence lets go of it."""
        self._end_pins(self._pins.expired(time.monotonic()))
        num_whole = len(table.path) - self._ends_in_partial_page(table)
        for owner, seconds, num_tokens in table.retention:
            room = self._pins.room_for(owner)
            path, attachments = self._to_retain(table, table.path[:num_whole], num_tokens, room)
            if not path:
                continue
            self._begin_pin(pin := Pin(owner, time.monotonic() + seconds, path, attachments))
            self._end_pins(self._pins.replaced_by(pin))
            while excess := self._pins.over_limit():
                self._end_pins([excess])

    def _to_retain(
        self, table: PageTable, whole: list[Node], num_tokens: int, max_pages: int
    ) -> tuple[list[Node], list[Attachment]]:
        """All that the longest hit within `num_tokens` and `max_pages` would need."""
        return whole[: min(num_tokens // self.page_tokens, max_pages)], []

    def _begin_pin(self, pin: Pin) -> None:
        self._pins.add(pin)
        for node in pin.path:
            node.num_users += 1

    def _end_pins(self, pins: Iterable[Pin]) -> None:
        for pin in pins:
            self._pins.remove(pin)
            self._let_go(pin.path)

    def _share(self, partition: Hashable, path: Sequence[Node]) -> PageTable:
        table = PageTable(partition, [], [node.page_id for node in path])
        for node in path:
            self._hold(table, node)
        return table

    def _copy_pages(self, sources: list[int]) -> list[int]:
        """Taking pages may evict a source, whose bytes last. One that is taken needs no copy."""
        taken = self._take_pages(len(sources))
        fresh = [page_id for page_id in taken if page_id not in sources]
        targets = [source if source in taken else fresh.pop() for source in sources]
        for source, target in zip(sources, targets, strict=True):
            if source != target:
                self._copy_page(source, target)
        return targets

    def _release_pages(self, table: PageTable) -> None:
        if self._ends_in_partial_page(table) and table.path[-1].is_covered():
            self._detach(table.path.pop())
        self._pool.give_back_all(table.page_ids[len(table.path) :])
        self._let_go(table.path)

    def _let_go(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.num_users -= 1
            if node.num_users == 0:
                self._idle[node] = self._idle_rank
                self._only_pinned.discard(node)
            elif node.num_users == self._pins.holds.get(node):
                self._only_pinned.add(node)

    def _ends_in_partial_page(self, table: PageTable) -> bool:
        return bool(table.path) and len(table.path[-1].tokens) < self.page_tokens

    def _num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def _hold(self, table: PageTable, node: Node) -> None:
        self._idle.pop(node, None)
        self._only_pinned.discard(node)
        node.num_users += 1
        table.path.append(node)

    def _take_pages(self, count: int) -> list[int]:
        while self._pool.num_free < count:
            self._evict()
        return [self._pool.take() for _ in range(count)]

    def _evict(self) -> None:
        node, _ = self._idle.popitem(last=False)
        self.on_evict(node)
        self._detach(node)
        self._pool.give_back(node.page_id)

    def _root(self, partition: Hashable) -> Node:
        if partition not in self._roots:
            self._roots[partition] = root = Node()
            self._partitions[root] = partition
        return self._roots[partition]

    def _detach(self, node: Node) -> None:
        self._forget(node)
        parent = node.detach()
        if parent.parent is None and not parent.children:
            self._forget(parent)
            del self._roots[self._partitions.pop(parent)]

    def _forget(self, node: Node) -> None:
        """Drops whatever else a node owns, as it leaves the tree."""
