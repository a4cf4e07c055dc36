"""Products with weights, and the MLPs and activations that are made of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from sapwood.core.graph import (
    Columns,
    Columnwise,
    Graph,
    MlpNode,
    Node,
    Recorder,
    are_whole_heads,
    head_columns,
)
from sapwood.core.weight import Bytes, Weight

Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "relu2", "softplus"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset), for g = min(gate, limit)."""

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0


MlpActivation = Activation | ClampedSwiglu


@dataclass(frozen=True)
class LoraTarget:
    """A layer as an adapter knows it: a module of the original checkpoint, or some of its rows."""

    module: str
    num_rows: int  # Of the whole module.
    rows: tuple[int, ...] | None = None
    columns: tuple[int, ...] | None = None  # The module's column for each of the layer's.


class LoraWeights(NamedTuple):
    """One layer's LoRA matrices. They add scale * x @ A.T @ B.T to its result."""

    a: Bytes  # [rank, input]
    b: Bytes  # [output, rank]
    dtype: str  # F32, F16 or BF16
    scale: float


AdapterWeights = Mapping[LoraTarget, LoraWeights]


class Linear(NamedTuple):
    """x @ weight.T + bias, and the name under which a LoRA adapter may add to that."""

    weight: Weight  # [output, input]
    bias: Weight | None = None
    lora_target: LoraTarget | None = None


class Mlp(NamedTuple):
    """down(activation(gate(x)) * up(x)), or without the product."""

    gate: Linear
    up: Linear | None
    down: Linear
    activation: MlpActivation = "silu"


@dataclass(eq=False)
class Activate(Columnwise):
    kind: Activation


@dataclass(eq=False)
class Product(Node):
    """One of the results of `Ops.linear`."""

    layer: Linear
    siblings: list["Product"] = field(repr=False)  # All the results of the call, this one included.


@dataclass(eq=False)
class HeadProduct(Columnwise):
    """The result of `Ops.head_linear`."""

    weight: Weight  # [head * output, input]
    num_heads: int

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        dim = self.width // self.num_heads
        if not are_whole_heads(columns, dim):
            return None
        return [head_columns((column // dim for column in columns), self.weight.shape[1])]


@dataclass(eq=False)
class FeedForward(MlpNode):
    """The result of `Ops.mlp`."""

    mlp: Mlp

    @property
    def down(self) -> Weight:
        return self.mlp.down.weight


class ProductOps(Recorder):
    def activation(self, x: Node, kind: Activation) -> Node:
        return self._record(Activate((x,), x.width, kind))

    def linear(self, x: Node, *layers: Linear) -> list[Node]:
        """One result for each layer."""
        products: list[Product] = []
        products += [Product((x,), each.weight.shape[0], each, products) for each in layers]
        return [self._record(product) for product in products]

    def head_linear(self, x: Node, weight: Weight, num_heads: int) -> Node:
        """Each head of `x` times its own matrix. `weight` stacks them, with two axes or three."""
        if len(weight.shape) == 3:
            weight = replace(weight, shape=(weight.shape[0] * weight.shape[1], weight.shape[2]))
        rows, columns = weight.shape
        if rows % num_heads or x.width != num_heads * columns:
            raise ValueError(f"a {weight.shape} weight is not for {num_heads} heads of {x.width}")
        return self._record(HeadProduct((x,), rows, weight, num_heads))

    def mlp(self, x: Node, mlp: Mlp) -> Node:
        return self._record(FeedForward((x,), mlp.down.weight.shape[0], mlp))


def adaptable_layers(graph: Graph) -> dict[LoraTarget, Linear]:
    """The layers that a LoRA adapter may change. Experts are not among them."""
    layers: list[Linear | None] = [node.layer for node in graph.of_type(Product)]
    layers += [x for node in graph.of_type(FeedForward) for x in node.mlp[:3]]
    return {layer.lora_target: layer for layer in layers if layer and layer.lora_target}
