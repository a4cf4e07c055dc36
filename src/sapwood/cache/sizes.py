"""How many pages each kind of state takes."""

from bisect import bisect_right

from sapwood.core.state import StateLayout

# A chunk needs window pages for all of its tokens at once, so one sequence's are limited.
MAX_WINDOWED_CHUNK_TOKENS = 2048


class StateSizes:
    """Page counts for a model's layout. A *row* is one page of every window group."""

    def __init__(
        self,
        layout: StateLayout,
        page_tokens: int,
        step_tokens: int,
        *,
        runs_ahead: bool = False,
        span_tokens: int = 0,
    ) -> None:
        """`span_tokens` is the longest run of tokens that a step may not cut."""
        self.page_tokens, self.state_pages = page_tokens, layout.state_pages
        self.row_pages = len(layout.windows)
        self.window = max(layout.windows, default=0)  # All groups keep the longest.
        self.max_pending = layout.max_pending if layout.state_pages else 0
        # A snapshot inside a page also keeps every paged group's copy of that page.
        self.snapshot_pages = layout.state_pages and layout.state_pages + 1 + self.row_pages
        most = MAX_WINDOWED_CHUNK_TOKENS if layout.windows else step_tokens
        self.chunk_tokens = max(span_tokens, min(step_tokens, most))
        held_tokens = self.window + self.max_pending + (1 + runs_ahead) * self.chunk_tokens
        self.max_rows = self.num_pages(held_tokens) + 3  # Both ends are rounded out to pages.

    def num_pages(self, num_tokens: int) -> int:
        """The pages that so many tokens take in one paged group."""
        return -(-num_tokens // self.page_tokens)

    def rows_before(self, position: int) -> range:
        """The indices of the rows that a chunk which starts at `position` reads."""
        first = max(0, position - self.window + 1) // self.page_tokens
        return range(first, self.num_pages(position)) if self.row_pages else range(0)

    def rows_to_keep(self, position: int) -> range:
        """The rows to resume at `position`, or at the start of its page as a tier would."""
        first = self.rows_before(position - position % self.page_tokens).start
        return range(first, self.rows_before(position).stop)

    def extra_pages(self, num_tokens: int) -> int:
        """The most that a running sequence holds besides its full-attention pages."""
        num_rows = min(self.num_pages(num_tokens), self.max_rows)
        return num_rows * self.row_pages + 2 * self.snapshot_pages

    def sequence_pages(self, num_tokens: int) -> int:
        return self.num_pages(num_tokens) + self.extra_pages(num_tokens)

    def longest_sequence(self, num_pages: int) -> int:
        """How many tokens one sequence may have in a pool of this size."""
        lengths = range(self.page_tokens, (num_pages + 1) * self.page_tokens, self.page_tokens)
        return bisect_right(lengths, num_pages, key=self.sequence_pages) * self.page_tokens

    def resume_tokens(self) -> int:
        """The size of what a hit needs besides full-attention pages, in tokens of those."""
        return self.window * self.row_pages + self.snapshot_pages * self.page_tokens
