"""`Ops`, in which models are written. Each domain's file has its specs, nodes and methods.

A node's class holds its settings. The method that records it says what it computes.
"""

from typing import Protocol

from sapwood.core.graph import Graph, Node
from sapwood.core.ops.attention import AttentionOps
from sapwood.core.ops.experts import ExpertOps
from sapwood.core.ops.ngrams import NgramOps
from sapwood.core.ops.products import ProductOps
from sapwood.core.ops.recurrent import RecurrentOps
from sapwood.core.ops.rope import RopeOps
from sapwood.core.ops.rows import RowOps
from sapwood.core.ops.sparse import SparseOps
from sapwood.core.ops.streams import StreamOps

__all__ = ["Model", "Node", "Ops", "trace"]


class Ops(
    RowOps,
    ProductOps,
    ExpertOps,
    RopeOps,
    AttentionOps,
    RecurrentOps,
    NgramOps,
    SparseOps,
    StreamOps,
):
    """Records a model's calls as a graph. Each node is a tensor with a row for each token.

    A model cannot see into a tensor or the batch, so it is recorded once, and backends lower the
    graph to their kernels.
    """


class Model(Protocol):
    """What a backend needs to know of a model."""

    overflows_float16: bool
    is_encoder: bool  # An encoder takes whole sequences, so no keys outlast their layer.
    vocab_size: int
    context_length: int

    @property
    def weight_bytes(self) -> int: ...

    @property
    def converted_bytes(self) -> int:
        """The bytes of the weights that cannot be read in place from their file."""

    def forward(self, ops: Ops) -> Node:
        """The logits of the output rows."""


def trace(model: Model) -> Graph:
    """Records a model's forward pass. No weight is loaded."""
    ops = Ops()
    result = model.forward(ops)
    return Graph(ops.nodes, result)
