"""A batch's chunks as one array of integers, which reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sapwood.backends.gpu.sharing import MAX_LEVELS, shared_runs
from sapwood.core.batch import Chunk

PAGE_TOKENS = 16
TILE_QUERIES = 64
TILE_WORDS = 6
ADAPTER_ROWS = 16  # In a tile of the adapters' kernels.
MAX_SHARING_ROWS = 512  # More rows than this fill their tiles without help.
Ints = NDArray[np.int32]
Words = TypeVar("Words", Ints, Tensor)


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

    def views(self, words: Words) -> list[Words]:
        pairs = zip(_starts(self.lengths), self.lengths, strict=False)
        return [words[start : start + length] for start, length in pairs]


def _starts(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(-(-length // 4) * 4 for length in lengths)]


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # May hold placeholders.
    positions: Tensor
    slots: Tensor  # page id * PAGE_TOKENS + offset in the page; -1 for padding.
    output_rows: Tensor
    # Queries go through attention in tiles: (first row, number of rows, where their pages begin in
    # page_ids, first key, end key, level). A padding tile has no rows.
    tiles: Tensor  # Each row is in one, with the keys that it does not share.
    shared_tiles: Tensor  # Rows of several sequences, and keys that they all have. Often empty.
    reaches: Tensor  # The last position that each row sees.
    token_rows: Tensor  # The row of each of the batch's tokens, since sharing sorts its chunks.
    # Rows by adapter, as (slot, rows padded with -1): of the tokens, and of the outputs.
    adapter_tiles: tuple[Tensor, Tensor]
    page_ids: Tensor
    tile_tokens: int  # No unshared tile has more rows.
    input_embeddings: tuple[Tensor, Tensor] | None = None  # Tokens of the batch, and their rows.

    @classmethod
    def from_views(cls, views: list[Tensor], tile_tokens: int) -> "Inputs":
        token_ids, positions, slots, output_rows, own, shared, reaches, token_rows = views[:8]
        tiles, shared_tiles = (x.view(len(x) // TILE_WORDS, TILE_WORDS) for x in (own, shared))
        a, b = (x.view(len(x) // (1 + ADAPTER_ROWS), 1 + ADAPTER_ROWS) for x in views[8:10])
        return cls(
            *(token_ids, positions, slots, output_rows, tiles, shared_tiles, reaches, token_rows),
            adapter_tiles=(a, b),
            page_ids=views[10],
            tile_tokens=tile_tokens,
        )


def max_shared_tiles(num_rows: int) -> int:
    """At each level a run has at least two rows, and only its last tile can have just one."""
    return MAX_LEVELS * -(-2 * num_rows // 3)


def pack_batch(
    batch: Sequence[Chunk],
    tile_tokens: int,
    pad_to: int = 0,
    shared_tokens: int = 0,
    has_adapters: bool = False,
) -> Packed:
    """A shared tile has up to `shared_tokens` rows; 0 shares nothing.

    Among batches of decoding with the same `pad_to`, only the last section's length varies, and
    whether there are shared tiles.
    """
    shares = shared_tokens > 1 and sum(len(x.token_ids) for x in batch) <= MAX_SHARING_ROWS
    order = sorted(range(len(batch)), key=lambda i: list(batch[i].page_ids) if shares else [])
    batch = [batch[i] for i in order]
    columns = [(len(x.token_ids), x.start, len(x.samples), len(x.page_ids)) for x in batch]
    counts, starts, num_samples, num_pages = np.array(columns, np.int64).reshape(-1, 4).T
    token_ids = np.fromiter(chain.from_iterable(x.token_ids for x in batch), np.int32)
    page_ids = np.fromiter(chain.from_iterable(x.page_ids for x in batch), np.int32)
    first_rows, tables = np.cumsum([0, *counts]), np.cumsum(num_pages) - num_pages

    first_keys, shared = np.zeros_like(starts), []
    num_past = (starts // PAGE_TOKENS).tolist()
    for members, pages, level in (
        shared_runs([x.page_ids for x in batch], num_past) if shares else ()
    ):
        first_keys[members.start : members.stop] = end = pages.stop * PAGE_TOKENS
        keys, end_row = (
            (tables[members.start], pages.start * PAGE_TOKENS, end),
            first_rows[members.stop],
        )
        for row in range(first_rows[members.start], end_row, shared_tokens):
            shared.append((row, min(shared_tokens, end_row - row), *keys, level))

    # One entry for each row.
    chunk = np.repeat(np.arange(len(batch)), counts)
    rows = np.arange(len(chunk))
    within = rows - first_rows[chunk]
    left, positions, table = counts[chunk] - within, starts[chunk] + within, tables[chunk]
    slots = page_ids[table + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    sizes = np.minimum(left, tile_tokens)
    reaches = positions.copy()
    for first_row, x in zip(first_rows, batch, strict=False):
        for first, end in x.spans:
            reaches[first_row + first - x.start : first_row + end - x.start] = end - 1
    ends = reaches[rows + sizes - 1] + 1
    tiles = np.stack([rows, sizes, table, first_keys[chunk], ends, 0 * rows], axis=1)
    token_rows = np.argsort(np.array(order, int)[chunk], kind="stable")
    sampled = token_rows[(left <= num_samples[chunk])[token_rows]]
    adapters = np.array([x.adapter for x in batch], int)[chunk]

    def padded(values: NDArray[np.integer], least: int = pad_to, fill: int = 0) -> Ints:
        array = np.full((max(len(values), least), *values.shape[1:]), fill, np.int32)
        array[: len(values)] = values
        return array

    most_shared = max_shared_tiles(pad_to) if shared else 0
    return Packed.of(
        padded(token_ids),
        padded(positions),
        padded(slots, fill=-1),
        padded(sampled, max(pad_to, 1)),  # No kernel takes zero rows.
        padded(tiles[within % tile_tokens == 0]),
        padded(np.array(shared, int).reshape(-1, TILE_WORDS), most_shared),
        padded(reaches),
        padded(token_rows),
        *(padded(_by_adapter(x), pad_to * has_adapters, -1) for x in (adapters, adapters[sampled])),
        page_ids,
    )


def _by_adapter(slots: NDArray[np.integer]) -> Ints:
    tiles = [np.empty((0, 1 + ADAPTER_ROWS), np.int32)]
    for slot in np.unique(slots[slots >= 0]):
        rows = np.flatnonzero(slots == slot)
        filled = np.pad(rows, (0, -len(rows) % ADAPTER_ROWS), constant_values=-1)
        tiles.append(np.insert(filled.reshape(-1, ADAPTER_ROWS), 0, slot, axis=1).astype(np.int32))
    return np.concatenate(tiles)
