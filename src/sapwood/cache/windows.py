"""Window groups: rows of pages that slide with a sequence, and stay only before its checkpoints."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from sapwood.cache.attachments import Attachments
from sapwood.cache.page_table import Hit, PageTable, WindowTable
from sapwood.cache.sizes import StateSizes
from sapwood.cache.tree import Attachment, Node


class Windows:
    """Manages rows: a row is one page of each window group, and belongs to its tokens' node.

    A hit may land at any position whose window has all of its rows.
    """

    def __init__(
        self, sizes: StateSizes, attachments: Attachments, take: Callable[[int], list[int]]
    ) -> None:
        self._sizes, self._attachments, self._take = sizes, attachments, take

    def longest_hit(self, hit: Hit, limit: int, *, has_last_page: bool = False) -> int:
        """The last position up to `limit` whose window is cached.

        With `has_last_page`, the row of the page that `limit` falls in comes from elsewhere.
        """
        size, (end, offset) = self._sizes.page_tokens, divmod(limit, self._sizes.page_tokens)
        has_last_page = has_last_page or not offset or node_at(hit, end).row is not None
        if has_last_page and all(
            x.row for x in hit.path[self._sizes.rows_before(limit).start : end]
        ):
            return limit
        num_rows = self._sizes.num_pages(self._sizes.window - 1)  # Before the start of a page.
        for index in range(end - 1, -1, -1):
            if end - index > num_rows:
                break
            if hit.path[index].row is None:
                end = index
        return end * size

    def open(self, path: Sequence[Node], position: int) -> WindowTable:
        """Holds the whole rows that a hit at `position` reads. `path` has only whole pages."""
        first = self._sizes.rows_before(position).start
        table = WindowTable([[-1] * first for _ in range(self._sizes.row_pages)], first)
        for node in path[first:]:
            assert node.row is not None
            self._attachments.hold(node.row)
            self.append(table, node.row)
        return table

    def append(self, table: WindowTable, row: Attachment) -> None:
        table.rows.append(row)
        for page_ids, page_id in zip(table.page_ids, row.page_ids, strict=True):
            page_ids.append(page_id)

    def num_missing(self, table: WindowTable, num_tokens: int) -> int:
        """How many more pages the table needs for `num_tokens`."""
        num_rows = self._sizes.num_pages(num_tokens) - len(table.page_ids[0])
        return max(0, num_rows) * self._sizes.row_pages

    def grow(self, table: WindowTable, num_tokens: int) -> None:
        for _ in range(len(table.page_ids[0]), self._sizes.num_pages(num_tokens)):
            self.append(table, Attachment(self._take(self._sizes.row_pages)))

    def publish(self, table: WindowTable, path: Sequence[Node], first_new: int) -> None:
        """Gives the nodes from `first_new` on their rows, or shares those that they have."""
        for index in range(first_new, len(path)):
            node, own = path[index], table.rows[index - table.first]
            if node.row is None:
                own.node, node.row = node, own
            elif node.row is not own:
                self._attachments.hold(node.row)
                self._attachments.release(own)
                table.rows[index - table.first] = node.row
                for page_ids, page_id in zip(table.page_ids, node.row.page_ids, strict=True):
                    page_ids[index] = page_id

    def slide(self, table: WindowTable, checkpoints: Sequence[int], first: int) -> None:
        """Lets go of the rows before index `first`. Those that a checkpoint reads stay cached."""
        size = self._sizes.page_tokens
        while table.rows and table.first < first:
            row, index = table.rows.popleft(), table.first
            for checkpoint in checkpoints[bisect_right(checkpoints, index * size) :]:
                if index < self._sizes.rows_to_keep(checkpoint).start:
                    break
                row.worth = max(row.worth, self._worth(checkpoints, checkpoint))
            self._attachments.release(row)
            for page_ids in table.page_ids:
                page_ids[index] = -1
            table.first += 1

    def kept_rows(self, table: PageTable, positions: Sequence[int]) -> Iterator[Attachment]:
        """The cached rows that hits at these positions would read."""
        for index in sorted({i for x in positions for i in self._sizes.rows_to_keep(x)}):
            if index < len(table.path) and (row := table.path[index].row):
                yield row

    def _worth(self, checkpoints: Sequence[int], position: int) -> float:
        """A window saves the tokens since the last checkpoint that shares none of its rows."""
        window = self._sizes.window
        previous = max((x for x in checkpoints if x <= position - window), default=0)
        return (position - previous) / (min(position, window) * self._sizes.row_pages)


def node_at(hit: Hit, index: int) -> Node:
    node = hit.path[index] if index < len(hit.path) else hit.partial
    assert node is not None
    return node
