"""A batch's chunks as one array of integers, which reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sapwood.core.batch import Chunk

PAGE_TOKENS = 16
TILE_QUERIES = 64
Ints = NDArray[np.int32]


def tile_tokens(group_size: int) -> int:
    """How many tokens go through attention together, when `group_size` heads share a KV head."""
    return max(1, TILE_QUERIES >> (group_size - 1).bit_length())


@dataclass(frozen=True)
class Packed:
    """Sections of 32-bit words, end to end. Each is aligned, or Triton would compile it anew."""

    words: Ints
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, *sections: ArrayLike) -> "Packed":
        arrays = [np.asarray(section, np.int32).ravel() for section in sections]
        lengths = tuple(map(len, arrays))
        starts = _starts(lengths)
        words = np.zeros(starts[-1], np.int32)
        for start, array in zip(starts, arrays, strict=False):
            words[start : start + len(array)] = array
        return cls(words, lengths)

    def views(self, on_device: Tensor) -> list[Tensor]:
        pairs = zip(_starts(self.lengths), self.lengths, strict=False)
        return [on_device[start : start + length] for start, length in pairs]


def _starts(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(-(-length // 4) * 4 for length in lengths)]


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # May hold placeholders.
    positions: Tensor
    slots: Tensor  # page id * PAGE_TOKENS + offset in the page; -1 for padding.
    output_rows: Tensor
    # Queries go through attention in tiles: (first row, number of rows, the first one's position,
    # where the sequence's pages begin in page_ids). A padding tile has no rows.
    tiles: Tensor
    page_ids: Tensor
    tile_tokens: int  # No tile has more rows.

    @classmethod
    def from_views(cls, views: list[Tensor], tile_tokens: int) -> "Inputs":
        token_ids, positions, slots, output_rows, tiles, page_ids = views
        return cls(
            token_ids, positions, slots, output_rows, tiles.view(-1, 4), page_ids, tile_tokens
        )


def pack_batch(batch: Sequence[Chunk], tile_tokens: int, pad_to: int = 0) -> Packed:
    """Only the last section's length varies among batches of decoding with the same `pad_to`."""
    columns = [(len(x.token_ids), x.start, len(x.draws), len(x.page_ids)) for x in batch]
    counts, starts, num_draws, num_pages = np.array(columns, np.int64).reshape(-1, 4).T
    token_ids = np.fromiter(chain.from_iterable(x.token_ids for x in batch), np.int32)
    page_ids = np.fromiter(chain.from_iterable(x.page_ids for x in batch), np.int32)

    # One entry for each row.
    chunk = np.repeat(np.arange(len(batch)), counts)
    rows = np.arange(len(chunk))
    within = rows - (np.cumsum(counts) - counts)[chunk]
    left, positions = counts[chunk] - within, starts[chunk] + within
    table = (np.cumsum(num_pages) - num_pages)[chunk]
    slots = page_ids[table + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    tiles = np.stack([rows, np.minimum(left, tile_tokens), positions, table], axis=1)

    def padded(values: NDArray[np.integer], least: int = pad_to, fill: int = 0) -> Ints:
        array = np.full((max(len(values), least), *values.shape[1:]), fill, np.int32)
        array[: len(values)] = values
        return array

    return Packed.of(
        padded(token_ids),
        padded(positions),
        padded(slots, fill=-1),
        padded(rows[left <= num_draws[chunk]], max(pad_to, 1)),  # No kernel takes zero rows.
        padded(tiles[within % tile_tokens == 0]),
        page_ids,
    )
