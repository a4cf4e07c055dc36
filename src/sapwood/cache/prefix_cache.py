"""Lends pages to requests, and keeps what they computed until the pages are needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from sapwood.cache.pool import PagePool
from sapwood.cache.tree import Node
from sapwood.core.batch import SampledToken


@dataclass(slots=True)
class Hit:
    """Cached tokens: whole pages to share, then perhaps the start of one more, to copy."""

    path: list[Node] = field(default_factory=list)
    partial: Node | None = None
    num_tokens: int = 0


@dataclass(eq=False, slots=True)
class PageTable:
    """A request's pages.

    page_ids:  | full pages, perhaps shared | its own partial page | reserved, still empty |
    path:      | their nodes .......................................|
    """

    partition: Hashable
    path: list[Node]
    page_ids: list[int]


class PrefixCache:
    """A `partition` is whatever besides the tokens decides a page's content, or who may see it."""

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
        self.on_evict: Callable[[Node], None] = lambda node: None  # Its page is still intact.
        self._pool = PagePool(num_pages)
        self._copy_page = copy_page
        self._roots: dict[Hashable, Node] = {}
        self._partitions: dict[Node, Hashable] = {}
        # Oldest first. A lease lets go from its end, so a node always precedes its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_available(self) -> int:
        return self._pool.num_free + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of pages that requests hold."""
        return 1 - self.num_available / self.num_pages

    def match(
        self, partition: Hashable, tokens: Sequence[int], limit: int, hit: Hit | None = None
    ) -> Hit:
        """The longest cached beginning of tokens[:limit]. An earlier `hit` is updated in place."""
        hit = hit or Hit()
        del hit.path[limit // self.page_tokens :]
        while hit.path and hit.path[-1].parent is None:  # Evicted, which leaves do first.
            hit.path.pop()
        hit.partial, hit.num_tokens = None, len(hit.path) * self.page_tokens
        node = hit.path[-1] if hit.path else self._roots.get(partition)
        while node is not None and hit.num_tokens < limit:
            end = min(limit, hit.num_tokens + self.page_tokens)
            node, length = node.closest_child(tuple(tokens[hit.num_tokens : end]))
            hit.num_tokens += length
            if node is None or length < self.page_tokens:
                hit.partial = node
                break
            hit.path.append(node)
        return hit

    def has_room(self, hit: Hit, num_tokens: int, spare: int = 0) -> bool:
        num_needed = self._num_pages_for(num_tokens) - len(hit.path) + spare
        return (
            num_needed + len(hit.path) <= self.num_available
            or num_needed + sum(node in self._idle for node in hit.path) <= self.num_available
        )

    def acquire(
        self, partition: Hashable, hit: Hit, num_tokens: int, spare: int
    ) -> PageTable | None:
        """Room for `num_tokens` that begin with a fresh `hit`, if `spare` pages would be left."""
        if not self.has_room(hit, num_tokens, spare):
            return None
        page_table = PageTable(partition, [], [node.page_id for node in hit.path])
        for node in hit.path:
            self._hold(page_table, node)
        if hit.partial is not None:
            if hit.partial in self._idle:
                self._idle.move_to_end(hit.partial)
            # Taking a page may evict the source, whose bytes last until the next step or copy.
            page_table.page_ids.append(self._take_page())
            self._copy_page(hit.partial.page_id, page_table.page_ids[-1])
        self.grow(page_table, num_tokens)
        return page_table

    def grow(self, page_table: PageTable, num_tokens: int) -> bool:
        num_new = self._num_pages_for(num_tokens) - len(page_table.page_ids)
        if num_new > self.num_available:
            return False
        page_table.page_ids += [self._take_page() for _ in range(num_new)]
        return True

    def publish(self, page_table: PageTable, tokens: Sequence[int], num_computed: int) -> None:
        """Offers tokens[:num_computed] to other requests."""
        if not self.enabled:
            return
        scores = None
        if self._ends_in_partial_page(page_table):
            scores = page_table.path[-1].scores
            self._detach(page_table.path.pop())
        for index in range(len(page_table.path), self._num_pages_for(num_computed)):
            start = index * self.page_tokens
            content = tuple(tokens[start : min(num_computed, start + self.page_tokens)])
            parent = page_table.path[-1] if page_table.path else self._root(page_table.partition)
            node, length = parent.closest_child(content)
            if node is not None and length == self.page_tokens:
                # Same tokens, same bits: one copy is enough.
                self._pool.give_back(page_table.page_ids[index])
                page_table.page_ids[index] = node.page_id
            else:
                node = parent.add_child(content, page_table.page_ids[index])
            node.offer_scores(scores)
            scores = None
            self._hold(page_table, node)

    def annotate(
        self, page_table: PageTable, scores: Sequence[SampledToken], start: int, depth: int
    ) -> None:
        """Keeps the scores of published tokens from `start` on. scores[i] is token i + 1's."""
        size = self.page_tokens
        for index, node in enumerate(page_table.path[start // size :], start // size):
            positions = range(index * size, min(index * size + len(node.tokens), len(scores) + 1))
            if positions:
                node.offer_scores(([scores[i - 1] if i else None for i in positions], depth))

    def scores(self, hit: Hit, start: int, depth: int) -> list[SampledToken]:
        """Those kept for a hit's tokens from `start` on, each with its `depth` likeliest tokens."""
        found = []
        for position in range(start, hit.num_tokens):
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
        path = self.match(partition, tokens, end).path
        if len(path) < first or not (page_table := self.acquire(partition, Hit(path), end, 0)):
            return None
        if missing := page_table.page_ids[len(path) :]:
            write(missing, pages[len(path) - first :])
        self.publish(page_table, tokens, end)
        self.release(page_table)
        return page_table.path[len(path) :]

    def clear(self) -> None:
        """Forgets all that no lease holds."""
        while self._idle:
            self._pool.give_back(self._evict())

    def release(self, page_table: PageTable) -> None:
        if self._ends_in_partial_page(page_table) and page_table.path[-1].is_covered():
            self._detach(page_table.path.pop())
        for page_id in reversed(page_table.page_ids[len(page_table.path) :]):
            self._pool.give_back(page_id)
        for node in reversed(page_table.path):
            node.num_users -= 1
            if node.num_users == 0:
                self._idle[node] = None

    def audit(self, page_tables: Iterable[PageTable]) -> None:
        """Asserts that every page is in exactly one place, given all the leases that are out."""
        page_tables = list(page_tables)
        nodes = [node for root in self._roots.values() for node in root.descendants()]
        private = [
            page
            for page_table in page_tables
            for page in page_table.page_ids[len(page_table.path) :]
        ]
        everywhere = self._pool.free_ids() + [node.page_id for node in nodes] + private
        assert sorted(everywhere) == list(range(self._pool.num_pages))
        users = Counter(node for page_table in page_tables for node in page_table.path)
        assert all(node.num_users == users[node] for node in nodes)
        assert set(self._idle) == {node for node in nodes if node.num_users == 0}
        assert all(root.children for root in self._roots.values())

    def _ends_in_partial_page(self, page_table: PageTable) -> bool:
        return bool(page_table.path) and len(page_table.path[-1].tokens) < self.page_tokens

    def _num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def _hold(self, page_table: PageTable, node: Node) -> None:
        self._idle.pop(node, None)
        node.num_users += 1
        page_table.path.append(node)

    def _take_page(self) -> int:
        return self._pool.take() if self._pool.num_free > 0 else self._evict()

    def _evict(self) -> int:
        node, _ = self._idle.popitem(last=False)
        self.on_evict(node)
        self._detach(node)
        return node.page_id

    def _root(self, partition: Hashable) -> Node:
        if partition not in self._roots:
            self._roots[partition] = root = Node()
            self._partitions[root] = partition
        return self._roots[partition]

    def _detach(self, node: Node) -> None:
        parent = node.detach()
        if parent.parent is None and not parent.children:
            del self._roots[self._partitions.pop(parent)]
