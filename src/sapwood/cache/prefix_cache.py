"""Lends pages to requests, and keeps what they computed until the pages are needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from sapwood.cache.pool import PagePool
from sapwood.cache.tree import Node


@dataclass(slots=True)
class Hit:
    """Cached tokens: whole pages to share, then perhaps the start of one more, to copy."""

    path: list[Node] = field(default_factory=list)
    partial: Node | None = None
    num_tokens: int = 0


@dataclass(eq=False, slots=True)
class Lease:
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
        self.page_tokens = page_tokens
        self.enabled = enabled
        self._pool = PagePool(num_pages)
        self._copy_page = copy_page
        self._roots: dict[Hashable, Node] = {}
        self._partitions: dict[Node, Hashable] = {}
        # Oldest first. A lease lets go from its end, so a node always precedes its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_available(self) -> int:
        return self._pool.num_free + len(self._idle)

    def match(self, partition: Hashable, tokens: Sequence[int], limit: int) -> Hit:
        """The longest cached beginning of tokens[:limit]."""
        hit, node = Hit(), self._roots.get(partition)
        while node is not None and hit.num_tokens < limit:
            end = min(limit, hit.num_tokens + self.page_tokens)
            node, length = node.closest_child(tuple(tokens[hit.num_tokens : end]))
            hit.num_tokens += length
            if node is None or length < self.page_tokens:
                hit.partial = node
                break
            hit.path.append(node)
        return hit

    def acquire(self, partition: Hashable, hit: Hit, num_tokens: int, spare: int) -> Lease | None:
        """Room for `num_tokens` that begin with a fresh `hit`, if `spare` pages would be left."""
        num_new = self._num_pages_for(num_tokens) - len(hit.path)
        if num_new + sum(node in self._idle for node in hit.path) + spare > self.num_available:
            return None
        lease = Lease(partition, [], [node.page_id for node in hit.path])
        for node in hit.path:
            self._hold(lease, node)
        if hit.partial is not None:
            if hit.partial in self._idle:
                self._idle.move_to_end(hit.partial)
            # Taking a page may evict the source, whose bytes last until the next step or copy.
            lease.page_ids.append(self._take_page())
            self._copy_page(hit.partial.page_id, lease.page_ids[-1])
        self.grow(lease, num_tokens)
        return lease

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        num_new = self._num_pages_for(num_tokens) - len(lease.page_ids)
        if num_new > self.num_available:
            return False
        lease.page_ids += [self._take_page() for _ in range(num_new)]
        return True

    def publish(self, lease: Lease, tokens: Sequence[int], num_computed: int) -> None:
        """Offers tokens[:num_computed] to other requests."""
        if not self.enabled:
            return
        if self._ends_in_partial_page(lease):
            self._detach(lease.path.pop())
        for index in range(len(lease.path), self._num_pages_for(num_computed)):
            start = index * self.page_tokens
            content = tuple(tokens[start : min(num_computed, start + self.page_tokens)])
            parent = lease.path[-1] if lease.path else self._root(lease.partition)
            node, length = parent.closest_child(content)
            if node is not None and length == self.page_tokens:
                # Same tokens, same bits: one copy is enough.
                self._pool.give_back(lease.page_ids[index])
                lease.page_ids[index] = node.page_id
            else:
                node = parent.add_child(content, lease.page_ids[index])
            self._hold(lease, node)

    def release(self, lease: Lease) -> None:
        if self._ends_in_partial_page(lease) and lease.path[-1].is_covered():
            self._detach(lease.path.pop())
        for page_id in reversed(lease.page_ids[len(lease.path) :]):
            self._pool.give_back(page_id)
        for node in reversed(lease.path):
            node.num_users -= 1
            if node.num_users == 0:
                self._idle[node] = None

    def audit(self, leases: Iterable[Lease]) -> None:
        """Asserts that every page is in exactly one place, given all the leases that are out."""
        leases = list(leases)
        nodes = [node for root in self._roots.values() for node in root.descendants()]
        private = [page for lease in leases for page in lease.page_ids[len(lease.path) :]]
        everywhere = self._pool.free_ids() + [node.page_id for node in nodes] + private
        assert sorted(everywhere) == list(range(self._pool.num_pages))
        users = Counter(node for lease in leases for node in lease.path)
        assert all(node.num_users == users[node] for node in nodes)
        assert set(self._idle) == {node for node in nodes if node.num_users == 0}
        assert all(root.children for root in self._roots.values())

    def _ends_in_partial_page(self, lease: Lease) -> bool:
        return bool(lease.path) and len(lease.path[-1].tokens) < self.page_tokens

    def _num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def _hold(self, lease: Lease, node: Node) -> None:
        self._idle.pop(node, None)
        node.num_users += 1
        lease.path.append(node)

    def _take_page(self) -> int:
        if self._pool.num_free > 0:
            return self._pool.take()
        node, _ = self._idle.popitem(last=False)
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
