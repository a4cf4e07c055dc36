"""A digest of all that shapes the bits of a KV page, so that no foreign page can pass."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, cast

from xxhash import xxh3_128

from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.ops import Executor, LoraTarget, Model, Ops
from sapwood.core.weight import Weight

PIECE_BYTES = 16 << 20
PROBE_POSITION = 600  # Far enough that attention joins several spans.


def fingerprint(model: Model, executor: Executor) -> bytes:
    """Call it before any page is in use: it overwrites the first."""
    digest = hashlib.sha256(executor.numerics.encode())
    model.forward(cast(Ops[int], _Describer(digest.update)))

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


class _Describer:
    """`Ops` that writes down each call, with every argument and the content of every weight."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write, self._num_results = write, 0
        self._digests: dict[Weight, str] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*arguments: Any, **settings: Any) -> Any:
            self._write(repr(self._plain((name, arguments, sorted(settings.items())))).encode())
            first, count = self._num_results, len(arguments) - 1 if name == "linear" else 1
            self._num_results += count
            return list(range(first, first + count)) if name == "linear" else first

        return op

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Weight):
            plain = value.dtype, value.shape, self._content(value)
            return plain if value.scale == 1 else (*plain, value.scale)
        if isinstance(value, LoraTarget):
            return None
        if dataclasses.is_dataclass(value):
            return [self._plain(getattr(value, x.name)) for x in dataclasses.fields(value)]
        return [self._plain(x) for x in value] if isinstance(value, list | tuple) else value

    def _content(self, weight: Weight) -> str:
        if weight not in self._digests:
            digest = xxh3_128()
            if len(weight.shape) == 1:
                digest.update(weight.floats().tobytes())
            else:
                for _, rows in weight.pieces(PIECE_BYTES // weight.data.shape[1] + 1):
                    digest.update(rows.data)
            if weight.file:  # The backend must have loaded the very bytes that were digested.
                weight.file.check()
            self._digests[weight] = digest.hexdigest()
        return self._digests[weight]
