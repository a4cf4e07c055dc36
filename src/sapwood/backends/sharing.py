"""Finds the beginnings that a batch's sequences share, so that attention reads each once."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

MIN_SHARED_PAGES = 16  # A shorter run is not worth its partial results.
MAX_LEVELS = 3  # Of shared runs, one within another. Deeper ones are read by each sequence.


class SharedRun(NamedTuple):
    """Pages that some neighbouring sequences all have."""

    sequences: range
    pages: range
    level: int


def shared_runs(tables: Sequence[Sequence[int]], num_past: Sequence[int]) -> list[SharedRun]:
    """`tables` are sorted. Only each one's first `num_past` pages may be shared."""
    common = [
        _common_length(tables[i], tables[i + 1], min(num_past[i : i + 2]))
        for i in range(len(tables) - 1)
    ]
    runs, pending = [], [(range(len(tables)), 0, 0)]
    while pending:
        sequences, first_page, level = pending.pop()
        if len(sequences) < 2 or level == MAX_LEVELS:
            continue
        end_page = min(common[sequences.start : sequences.stop - 1])
        if end_page - first_page >= MIN_SHARED_PAGES:
            runs.append(SharedRun(sequences, range(first_page, end_page), level))
            first_page, level = end_page, level + 1
        cuts = [i + 1 for i in sequences[:-1] if common[i] < first_page + MIN_SHARED_PAGES]
        edges = [sequences.start, *cuts, sequences.stop]
        pending += [(range(a, b), first_page, level) for a, b in pairwise(edges)]
    return runs


def _common_length(a: Sequence[int], b: Sequence[int], most: int) -> int:
    """A page has one past, so two tables agree up to a point, and never after it."""
    return bisect_left(range(most), True, key=lambda i: a[i] != b[i])
