"""A digest of all that shapes the bits of a KV page, so that no foreign page can pass."""

import hashlib

from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.ops import Executor, Model, trace
from sapwood.engine.startup.graph_description import describe

PROBE_POSITION = 600  # Far enough that attention joins several spans.


def fingerprint(model: Model, executor: Executor) -> bytes:
    """Call it before any page is in use: it overwrites the first."""
    digest = hashlib.sha256(executor.numerics.encode())
    for call in describe(trace(model)):
        digest.update(call.encode())

    # What the kernels really compute covers compilers, libraries and our own changes to them.
    ids = [(37 * i + 11) % model.vocab_size for i in range(executor.page_tokens)]
    position = min(PROBE_POSITION, model.context_length - 1)
    chunks = [Chunk([token], i, [0], [SampleSpec()]) for i, token in enumerate(ids)]
    if executor.step_tokens >= len(ids):
        chunks = [Chunk(ids, 0, [0], [SampleSpec()])]
    chunks.append(Chunk(ids[:1], position, [0] * (position // len(ids) + 1), [SampleSpec()]))
    logits = [executor.logits([chunk]) for chunk in chunks]
    digest.update(logits[-1].tobytes())
    digest.update(executor.read_pages([0])()[0])
    return digest.digest()
