"""A digest of all that shapes the bits of a page, so that no foreign page can pass."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model, trace
from sapwood.engine.startup.graph_description import describe

PROBE_POSITION = 600  # Far enough that attention joins several spans.


def fingerprint(model: Model, executor: Executor) -> bytes:
    """Call it before any page is in use: it overwrites the first few.

    It is the same with window groups as without, although the pages differ.
    """
    digest = hashlib.sha256(executor.numerics.encode())
    for call in describe(trace(model)):
        digest.update(call.encode())
    for result in _probe(model, executor):
        digest.update(result)
    return digest.digest()


def _probe(model: Model, executor: Executor) -> Iterator[bytes | memoryview]:
    """What the kernels really compute covers compilers, libraries and our own changes to them."""
    layout, page_tokens = executor.state_layout, executor.page_tokens
    num_groups = 1 + len(layout.windows)
    if (needed := num_groups + layout.state_pages) > executor.num_pages:
        raise LoadError(f"the cache has {executor.num_pages} pages; one token needs {needed}")

    def chunk(token_ids: list[int], start: int) -> Chunk:
        """All of its positions are on one page for each group."""
        full, *windows = ([group] * (start // page_tokens + 1) for group in range(num_groups))
        return Chunk(token_ids, start, full, [SampleSpec()], window_page_ids=windows)

    ids = [(37 * i + 11) % model.vocab_size for i in range(page_tokens)]
    # A recurrent state is not carried between these chunks, so their size must not vary.
    is_whole = executor.step_tokens >= page_tokens and not layout.state_pages
    for each in [chunk(ids, 0)] if is_whole else [chunk([x], i) for i, x in enumerate(ids)]:
        executor.logits([each])
    last = chunk(ids[:1], min(PROBE_POSITION, model.context_length - 1))
    if layout.state_pages:
        state_in = list(range(num_groups, needed))
        _write_pattern(executor, state_in)
        last = replace(last, state_in=state_in, num_replayed=2)
        yield repr((executor.page_bytes, layout.state_pages, layout.max_pending)).encode()
    yield executor.logits([last]).tobytes()
    yield executor.ungrouped_page.join(executor.read_pages(range(num_groups))())


def _write_pattern(executor: Executor, page_ids: list[int]) -> None:
    """Makes up a recurrent state. A real one has unused bytes, which cannot be digested.

    Each float depends on its place, so the logits that follow change with the state's layout.
    """
    page_floats = executor.page_bytes // 4
    for index, page_id in enumerate(page_ids):
        places = np.arange(page_floats, dtype=np.int64) + index * page_floats
        pattern = (places * 7919 % 1021 / 4096).astype(np.float32)
        executor.write_pages([page_id], [pattern.data.cast("B")])
