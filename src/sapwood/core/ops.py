"""`Ops`, in which models are written. Model files import the ops' specs from here too."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from sapwood.core import graph
from sapwood.core.graph import Graph, Node
from sapwood.core.specs import (
    Activation,
    AdapterWeights,
    AttentionSpec,
    DeltaRuleSpec,
    Linear,
    LoraTarget,
    LoraWeights,
    Mlp,
    Rope,
    RouterSpec,
)
from sapwood.core.weight import Weight

__all__ = [
    "Activation",
    "AdapterWeights",
    "AttentionSpec",
    "DeltaRuleSpec",
    "Linear",
    "LoraTarget",
    "LoraWeights",
    "Mlp",
    "Model",
    "Node",
    "Ops",
    "Rope",
    "RouterSpec",
    "trace",
]


class Ops:
    """Records a model's calls as a graph. Each node is a tensor with a row for each token.

    A model cannot see into a tensor or the batch, so it is recorded once, and backends lower the
    graph to their kernels.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def _record(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def embed(self, table: Weight, *, by_position: bool = False) -> Node:
        return self._record(graph.Embed((), table.shape[1], table, by_position))

    def input_embeddings(self, width: int, otherwise: Node | None = None) -> Node:
        """The rows that the batch brings. Tokens that have none get `otherwise`'s, or zeros."""
        return self._record(graph.InputEmbeddings((otherwise,) if otherwise else (), width))

    def hidden_states(self, x: Node) -> None:
        """Lets the caller read `x` after each step. A model exposes at most one tensor."""
        self._record(graph.HiddenStates((x,), x.width))

    def output_rows(self, x: Node) -> Node:
        """Keeps only the rows that are sampled from."""
        return self._record(graph.OutputRows((x,), x.width))

    def concatenate(self, *parts: Node) -> Node:
        return self._record(graph.Concatenate(parts, sum(part.width for part in parts)))

    def split(self, x: Node, *widths: int) -> list[Node]:
        """Cuts `x` into runs of consecutive columns."""
        if sum(widths) != x.width:
            raise ValueError(f"cannot split {x.width} columns into {widths}")
        parts: list[graph.Split] = []
        for width, end in zip(widths, accumulate(widths), strict=True):
            parts.append(graph.Split((x,), width, end - width, parts))
        return [self._record(part) for part in parts]

    def take_columns(self, x: Node, order: Sequence[int]) -> Node:
        return self._record(graph.TakeColumns((x,), len(order), order))

    def add(self, a: Node, b: Node) -> Node:
        return self._record(graph.Add((a, b), a.width))

    def multiply(self, a: Node, b: Node) -> Node:
        """Element by element. A `b` of width 1 scales the whole row."""
        if b.width not in (1, a.width):
            raise ValueError(f"cannot multiply {a.width} columns by {b.width}")
        return self._record(graph.Multiply((a, b), a.width))

    def scale(self, x: Node, factor: float) -> Node:
        return self._record(graph.Scale((x,), x.width, factor))

    def soft_cap(self, x: Node, limit: float) -> Node:
        """limit * tanh(x / limit)"""
        return self._record(graph.SoftCap((x,), x.width, limit))

    def activation(self, x: Node, kind: Activation) -> Node:
        return self._record(graph.Activate((x,), x.width, kind))

    def rms_norm(self, x: Node, weight: Weight, eps: float) -> Node:
        """Normalises each run of len(weight) values: the whole row, or each head."""
        return self._record(graph.RmsNorm((x,), x.width, weight, eps))

    def layer_norm(self, x: Node, weight: Weight, bias: Weight, eps: float) -> Node:
        return self._record(graph.LayerNorm((x,), x.width, weight, bias, eps))

    def linear(self, x: Node, *layers: Linear) -> list[Node]:
        """One result for each layer."""
        products: list[graph.Product] = []
        products += [graph.Product((x,), each.weight.shape[0], each, products) for each in layers]
        return [self._record(product) for product in products]

    def mlp(self, x: Node, mlp: Mlp) -> Node:
        return self._record(graph.FeedForward((x,), mlp.down.weight.shape[0], mlp))

    def route(self, logits: Node, spec: RouterSpec) -> Node:
        """The ids and weights of each token's experts. Only `experts` can take the result."""
        return self._record(graph.Route((logits,), 2 * spec.top_k, spec))

    def experts(self, x: Node, routing: Node, mlps: Sequence[Mlp]) -> Node:
        """The weighted sum of the results of the MLPs that `route` chose."""
        if not isinstance(routing, graph.Route) or routing.inputs[0].width != len(mlps):
            raise ValueError(f"{len(mlps)} experts need a route among as many")
        return self._record(graph.Experts((x, routing), mlps[0].down.weight.shape[0], mlps))

    def rope(self, x: Node, rope: Rope) -> Node:
        return self._record(graph.Rotate((x,), x.width, rope))

    def attention(self, q: Node, k: Node, v: Node, spec: AttentionSpec) -> Node:
        """Caches k and v, and attends causally, except within a chunk's spans.

        In an encoder, a window limits the keys after a token as well as those before it.
        """
        return self._record(graph.Attention((q, k, v), q.width, spec))

    def causal_conv(self, x: Node, weight: Weight) -> Node:
        """Convolves each column over the last tokens. `weight` is [column, tap], oldest first."""
        if len(weight.shape) != 2 or weight.shape[0] != x.width:
            raise ValueError(f"cannot convolve {x.width} columns with a {weight.shape} weight")
        return self._record(graph.CausalConv((x,), x.width, weight))

    def gated_delta_rule(
        self, q: Node, k: Node, v: Node, a: Node, b: Node, spec: DeltaRuleSpec
    ) -> Node:
        """Linear attention. Each value head has an FP32 state S, [key_dim, value_dim].

        With q and k L2-normalised for each head (eps 1e-6), a token does:

            S *= exp(decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = q @ S * key_dim ** -0.5
        """
        num_heads, key_width = len(spec.key_heads), (max(spec.key_heads) + 1) * spec.key_dim
        widths = [key_width, key_width, num_heads * spec.value_dim, num_heads, num_heads]
        if [x.width for x in (q, k, v, a, b)] != widths:
            raise ValueError(f"the delta rule's inputs must have widths {widths}")
        return self._record(graph.GatedDeltaRule((q, k, v, a, b), v.width, spec))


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
