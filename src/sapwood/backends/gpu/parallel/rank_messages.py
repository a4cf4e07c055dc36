"""What the engine asks of its ranks, once they have started."""

from msgspec import Struct

from sapwood.backends.gpu.step.packing import PackedBatch
from sapwood.backends.sample_packing import PackedSamples


class _Tagged(Struct, tag=True, array_like=True):
    pass


class Forward(_Tagged):
    batch: PackedBatch


class Sample(_Tagged):
    """A rank of the last stage answers this, `ReadLogits` and `ReadHiddenStates` with an array."""

    samples: PackedSamples


class ReadLogits(_Tagged):
    pass


class ReadHiddenStates(_Tagged):
    pass


class CopyPage(_Tagged):
    source: int
    target: int


class ReadPages(_Tagged):
    """Each rank answers with its parts, on the socket for pages."""

    page_ids: list[int]


class WritePages(_Tagged):
    page_ids: list[int]
    parts: list[bytes]


class SetAdapter(_Tagged):
    slot: int
    weights: bytes  # Pickled `AdapterWeights`.


Command = (
    Forward
    | Sample
    | ReadLogits
    | ReadHiddenStates
    | CopyPage
    | ReadPages
    | WritePages
    | SetAdapter
)
