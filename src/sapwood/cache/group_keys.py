"""Names window rows and snapshots in the tiers, and finds where a stored prompt can resume."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

from sapwood.cache.records import Records
from sapwood.cache.sizes import StateSizes
from sapwood.cache.ungrouped import UngroupedRecords

Has = Callable[[Sequence[bytes]], list[bool]]  # Which of these keys a tier holds.


class GroupKeys:
    """The tiers' keys for window rows and snapshots, which derive from full-attention keys.

    In a `chain`, item 0 is the root's key and item i is that of a prompt's i-th page.
    """

    def __init__(self, sizes: StateSizes, ungrouped: UngroupedRecords | None) -> None:
        self._sizes, self.ungrouped = sizes, ungrouped

    def row(self, page_key: bytes) -> list[bytes]:
        return [_key(page_key, f"window {group + 1}") for group in range(self._sizes.row_pages)]

    def snapshot(self, page_key: bytes, tail: Sequence[int]) -> list[bytes]:
        key = Records.next_key(page_key, tail)
        return [_key(key, f"state {index}") for index in range(self._sizes.snapshot_pages)]

    @staticmethod
    def marker(page_key: bytes) -> bytes:
        """The key of a record which says that a snapshot follows this page, to shorten searches."""
        return _key(page_key, "snapshots")

    def needed_at(
        self, chain: Sequence[bytes], tokens: Sequence[int], position: int
    ) -> list[bytes]:
        """The whole rows, and then the snapshot, that a hit at `position` needs."""
        index, offset = divmod(position, self._sizes.page_tokens)
        rows = self._sizes.rows_before(position)
        keys = [key for i in rows if i < index for key in self.row(chain[i + 1])]
        return keys + self.snapshot(chain[index], tokens[position - offset : position])

    def last_stored(
        self, has: Has, chain: Sequence[bytes], tokens: Sequence[int], after: int
    ) -> int:
        """The last position past `after` for which a tier has all that is `needed_at`, or 0."""
        find = self._snapshot_positions if self._sizes.state_pages else self._window_positions
        for position in find(has, chain, tokens, after):
            if position > after and all(has(self.needed_at(chain, tokens, position))):
                return position
        return 0

    def _snapshot_positions(
        self, has: Has, chain: Sequence[bytes], tokens: Sequence[int], after: int
    ) -> Iterator[int]:
        size = self._sizes.page_tokens
        indices = range(len(chain) - 1, max(1, after // size) - 1, -1)
        for index, is_marked in zip(
            indices, has([self.marker(chain[i]) for i in indices]), strict=True
        ):
            if is_marked:
                start = index * size
                ends = range(min(len(tokens), start + size - 1), start - 1, -1)
                keys = [
                    _key(Records.next_key(chain[index], tokens[start:x]), "state 0") for x in ends
                ]
                yield from (end for end, found in zip(ends, has(keys), strict=True) if found)

    def _window_positions(
        self, has: Has, chain: Sequence[bytes], tokens: Sequence[int], after: int
    ) -> Iterator[int]:
        size, first = self._sizes.page_tokens, self._sizes.rows_before(after).start
        found = [False] * first + has([_key(key, "window 1") for key in chain[first + 1 :]])
        for position in range((len(chain) - 1) * size, after, -size):
            if all(found[index] for index in self._sizes.rows_before(position)):
                yield position


def _key(key: bytes, group: str) -> bytes:
    """The name is padded to an odd length, which a page's packed tokens never have."""
    return hashlib.sha256(key + group.encode().ljust(33, b"\0")).digest()
