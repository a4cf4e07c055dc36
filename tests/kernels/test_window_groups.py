"""Window layers in page tables of their own, which have nothing behind the window."""

import numpy as np
import pytest

from sapwood.core.batch import Chunk, SampleSpec
from tests.kernels.programs import build, poison
from tests.support.native import PAGE

LENGTH, WINDOWS = 560, [5, 300]
NUM_PAGES = LENGTH // PAGE


def three_layers(isa, groups, num_pages):
    def body(program, x):
        layers = zip([0, *WINDOWS], groups, strict=True)
        return program.concatenate(
            [program.attention(x, x, x, 16, 0.1, n, 0, g) for n, g in layers]
        )

    program = build(isa, body, np.random.default_rng(0).standard_normal((LENGTH, 32)))
    program.allocate_pages(num_pages)
    poison(program, range(num_pages))
    return program


def chunk(start, end, tables):
    behind = [max(0, start - window + 1) // PAGE for window in WINDOWS]
    windows = [[-1] * n + table[n:] for n, table in zip(behind, tables[1:], strict=False)]
    samples = [SampleSpec()] * (end - start)
    return Chunk(list(range(start, end)), start, tables[0], samples, window_page_ids=windows)


def test_groups_have_the_bits_of_one_table(isa, rng):
    plain = three_layers(isa, [0, 0, 0], NUM_PAGES)
    whole = plain.forward([chunk(0, LENGTH, [list(range(NUM_PAGES))])])
    program = three_layers(isa, [0, 1, 2], 3 * NUM_PAGES)
    assert program.page_bytes() < plain.page_bytes()
    tables = rng.permutation(3 * NUM_PAGES).reshape(3, -1).tolist()
    start = 0
    while start < LENGTH:
        end = min(LENGTH, start + int(rng.choice([1, 1, 7, 90])))
        each = chunk(start, end, tables)
        for table, kept in zip(tables[1:], each.window_page_ids, strict=True):
            poison(program, set(table) - set(kept))
        np.testing.assert_array_equal(program.forward([each]), whole[start:end])
        start = end

    # Sequences that share spans, with windows that overlap or leave gaps between them.
    program.forward([chunk(0, LENGTH, tables)])
    poison(program, tables[1][18:30])
    starts = [270, 500, 272, 559, 505, 30, 510]
    got = program.forward([chunk(start, start + 1, tables) for start in starts])
    np.testing.assert_array_equal(got, whole[starts])


def test_a_page_within_the_window_must_be_there():
    program = three_layers("portable", [0, 1, 2], 3)
    for windows, cause in [
        ([[1, 1]], "a page table for each"),
        ([[1], [2, 2]], "outside its pages"),
        ([[-1, 1], [2, 2]], "outside the cache"),
        ([[1, -1], [2, 2]], "outside the cache"),
        ([[1, 1], [2, 3]], "outside the cache"),
    ]:
        with pytest.raises(ValueError, match=cause):
            program.forward([Chunk([0], 19, [0, 0], window_page_ids=windows)])
    program.forward([Chunk([0], 20, [0, 0], window_page_ids=[[-1, 1], [2, 2]])])
    with pytest.raises(ValueError, match="window layers"):
        three_layers("portable", [1, 1, 2], 3)
