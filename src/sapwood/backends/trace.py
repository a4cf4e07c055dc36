"""`Ops` that only takes notes, so that fusing and sharding can see the whole model first."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.core.errors import LoadError
from sapwood.core.ops import Linear, LoraTarget, Mlp, Model, Rope
from sapwood.core.weight import Weight


@dataclass(eq=False)
class Node:
    """One tensor, and how it is made."""

    inputs: tuple["Node", ...] = field(repr=False)
    width: int
    is_per_output: bool = field(default=False, init=False)  # Or else a row for each token.


@dataclass(eq=False)
class Embed(Node):
    table: Weight
    by_position: bool


@dataclass(eq=False)
class Norm(Node):
    weight: Weight
    eps: float


@dataclass(eq=False)
class LayerNorm(Node):
    weight: Weight
    bias: Weight
    eps: float


@dataclass(eq=False)
class Scale(Node):
    factor: float


@dataclass(eq=False)
class SoftCap(Node):
    limit: float


@dataclass(eq=False)
class Columns(Node):
    order: Sequence[int]


class Given(Node):
    pass


class Exposed(Node):
    pass


class Concatenation(Node):
    pass


class Add(Node):
    pass


@dataclass(eq=False)
class Product(Node):
    layer: Linear
    siblings: list["Product"] = field(repr=False)  # All the results of one call, this one included.


@dataclass(eq=False)
class FeedForward(Node):
    mlps: Sequence[Mlp]


@dataclass(eq=False)
class Experts(FeedForward):
    top_k: int
    renormalizes: bool


@dataclass(eq=False)
class Rotation(Node):
    rope: Rope


@dataclass(eq=False)
class Attention(Node):
    head_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    rope: Rope | None  # Turns q and k first.


class OutputRows(Node):
    pass


def trace(model: Model) -> list[Node]:
    """In the order of computing. The last is the logits."""
    tracer = _Tracer()
    result = model.forward(tracer)
    assert result is tracer.nodes[-1]
    if any(isinstance(x, Rotation) for node in tracer.nodes for x in node.inputs):
        raise LoadError("on a GPU, RoPE must turn both of attention's q and k, and nothing else")
    return tracer.nodes


def adaptable_layers(nodes: Sequence[Node]) -> dict[LoraTarget, Linear]:
    """Experts are not among them."""
    layers: list[Linear | None] = [node.layer for node in nodes if isinstance(node, Product)]
    layers += [x for node in nodes if type(node) is FeedForward for x in node.mlps[0][:3]]
    return {layer.site: layer for layer in layers if layer and layer.site}


class _Tracer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def _note(self, node: Node) -> Node:
        node.is_per_output = isinstance(node, OutputRows) or any(
            x.is_per_output for x in node.inputs
        )
        self.nodes.append(node)
        return node

    def embed(self, table: Weight, *, by_position: bool = False) -> Node:
        return self._note(Embed((), table.shape[1], table, by_position))

    def input_embeddings(self, width: int, otherwise: Node | None = None) -> Node:
        return self._note(Given((otherwise,) if otherwise else (), width))

    def hidden_states(self, x: Node) -> None:
        self._note(Exposed((x,), x.width))

    def concatenate(self, *parts: Node) -> Node:
        return self._note(Concatenation(parts, sum(part.width for part in parts)))

    def layer_norm(self, x: Node, weight: Weight, bias: Weight, eps: float) -> Node:
        return self._note(LayerNorm((x,), x.width, weight, bias, eps))

    def scale(self, x: Node, factor: float) -> Node:
        return self._note(Scale((x,), x.width, factor))

    def soft_cap(self, x: Node, limit: float) -> Node:
        return self._note(SoftCap((x,), x.width, limit))

    def take_columns(self, x: Node, order: Sequence[int]) -> Node:
        return self._note(Columns((x,), len(order), order))

    def rms_norm(self, x: Node, weight: Weight, eps: float) -> Node:
        return self._note(Norm((x,), x.width, weight, eps))

    def add(self, a: Node, b: Node) -> Node:
        return self._note(Add((a, b), a.width))

    def linear(self, x: Node, *layers: Linear) -> list[Node]:
        products: list[Product] = []
        products += [Product((x,), layer.weight.shape[0], layer, products) for layer in layers]
        return [self._note(product) for product in products]

    def mlp(self, x: Node, mlp: Mlp) -> Node:
        return self._note(FeedForward((x,), mlp.down.weight.shape[0], [mlp]))

    def experts(
        self, x: Node, logits: Node, experts: Sequence[Mlp], top_k: int, renormalizes: bool
    ) -> Node:
        return self._note(Experts((x, logits), x.width, experts, top_k, renormalizes))

    def rope(self, x: Node, rope: Rope) -> Node:
        return Rotation((x,), x.width, rope)  # Not a step of its own: attention takes it over.

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        *,
        head_dim: int,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
    ) -> Node:
        rope = None
        if isinstance(q, Rotation) and isinstance(k, Rotation) and q.rope == k.rope:
            rope, q, k = q.rope, q.inputs[0], k.inputs[0]
        return self._note(Attention((q, k, v), q.width, head_dim, scale, window, soft_cap, rope))

    def output_rows(self, x: Node) -> Node:
        return self._note(OutputRows((x,), x.width))
