"""Reads a sliding-window model's records in their older form, in which a page holds every layer."""

from collections.abc import Hashable, Iterator, Sequence

from sapwood.cache.records import Records
from sapwood.cache.sizes import StateSizes
from sapwood.cache.tier import Tier
from sapwood.core.state import UngroupedPage


class UngroupedRecords:
    """Cuts records that hold every layer into groups. Such records are only ever read."""

    def __init__(
        self, fingerprint: bytes, page: UngroupedPage, page_bytes: int, sizes: StateSizes
    ) -> None:
        self.records = Records(fingerprint, page.num_bytes)
        self._page, self._page_bytes, self._sizes = page, page_bytes, sizes

    def stored_keys(self, tier: Tier, partition: Hashable, tokens: Sequence[int]) -> list[bytes]:
        """The keys of as many of a prompt's first pages as the tier holds."""
        size, chain = self._sizes.page_tokens, [self.records.root_key(partition)]
        if not tier.count_leading(self.records.extend(chain, tokens[:size], size)[1:]):
            return []  # Nearly always, so the other keys are not worked out.
        keys = self.records.extend(chain, tokens, size)[1:]
        return keys[: tier.count_leading(keys)]

    def read(
        self, tier: Tier, keys: list[bytes], first: int, page_s: float
    ) -> Iterator[tuple[list[memoryview], int]]:
        """Full-attention pages from index `first` on, then the last window and its position."""
        position = len(keys) * self._sizes.page_tokens
        window, rows = self._sizes.rows_before(position), []
        index = min(first, window.start)
        for batch in tier.read(keys[index:], page_s, self.records):
            full = []
            for page in batch:
                own, *row = self._page.cut(page, self._page_bytes)
                full += [own] if index >= first else []
                rows += row if index in window else []
                index += 1
            if full:
                yield full, 0
        if index == len(keys):
            yield rows, position
