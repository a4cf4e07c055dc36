"""The graph that `Ops` records: a type of node for each op. `Ops` says what each computes.

A node's base class declares how tensor parallelism may split it: see `backends/sharding.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

from sapwood.core.specs import (
    Activation,
    AttentionSpec,
    DeltaRuleSpec,
    Linear,
    LoraTarget,
    Mlp,
    Rope,
    RouterSpec,
)
from sapwood.core.weight import Weight

Columns = Sequence[int]  # Of a tensor, in ascending order.


@dataclass(eq=False)
class Node:
    """One tensor, and how it is made. The fingerprint covers each field that has a repr."""

    keeps_state: ClassVar[bool] = False  # Whether it has a part of the cache's pages.

    inputs: tuple["Node", ...] = field(repr=False)
    width: int
    # Whether its rows are those that are sampled from, rather than one for each token.
    is_per_output: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        inherits = any(x.is_per_output for x in self.inputs)
        self.is_per_output = inherits or isinstance(self, OutputRows)


class Columnwise(Node):
    """A node of which a rank can compute some columns, from some columns of the inputs."""

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        """What `columns` need of each input, or None if they cannot be computed by themselves."""
        return [columns] * len(self.inputs)


class Heads(NamedTuple):
    dim: int  # The columns of the result that one head gives.
    group_size: int  # How many neighbouring heads share their keys, and had best share a rank.


class Headwise(Columnwise, ABC):
    """A node with independent heads, which the ranks divide between them."""

    @property
    @abstractmethod
    def heads(self) -> Heads: ...


class MlpNode(Node, ABC):
    """A node whose hidden units the ranks divide, and whose partial results they add up."""

    @property
    @abstractmethod
    def down(self) -> Weight: ...


def head_columns(heads: Iterable[int], dim: int) -> Columns:
    return [head * dim + i for head in sorted(set(heads)) for i in range(dim)]


def _are_whole_heads(columns: Columns, dim: int) -> bool:
    return len({column // dim for column in columns}) * dim == len(columns)


@dataclass(eq=False)
class Embed(Node):
    table: Weight
    by_position: bool


class InputEmbeddings(Node):
    pass


class HiddenStates(Node):
    pass


class OutputRows(Columnwise):
    pass


class Concatenate(Node):
    pass


@dataclass(eq=False)
class Split(Columnwise):
    """One of the results of `Ops.split`."""

    first_column: int
    siblings: list["Split"] = field(repr=False)  # All the results of the call, this one included.

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        return [[self.first_column + column for column in columns]]


@dataclass(eq=False)
class TakeColumns(Node):
    order: Sequence[int]


class Add(Columnwise):
    pass


class Multiply(Columnwise):
    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        return [columns, columns if self.inputs[1].width > 1 else [0]]


@dataclass(eq=False)
class Scale(Columnwise):
    factor: float


@dataclass(eq=False)
class SoftCap(Columnwise):
    limit: float


@dataclass(eq=False)
class Activate(Columnwise):
    kind: Activation


@dataclass(eq=False)
class RmsNorm(Columnwise):
    weight: Weight
    eps: float

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        return [columns] if _are_whole_heads(columns, self.weight.shape[0]) else None


@dataclass(eq=False)
class LayerNorm(Node):
    weight: Weight
    bias: Weight
    eps: float


@dataclass(eq=False)
class Product(Node):
    """One of the results of `Ops.linear`."""

    layer: Linear
    siblings: list["Product"] = field(repr=False)  # All the results of the call, this one included.


@dataclass(eq=False)
class FeedForward(MlpNode):
    mlp: Mlp

    @property
    def down(self) -> Weight:
        return self.mlp.down.weight


@dataclass(eq=False)
class Route(Node):
    spec: RouterSpec


@dataclass(eq=False)
class Experts(MlpNode):
    mlps: Sequence[Mlp]

    @property
    def down(self) -> Weight:
        return self.mlps[0].down.weight


@dataclass(eq=False)
class Rotate(Columnwise):
    """The result of `Ops.rope`."""

    rope: Rope

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        head_dim = 2 * len(self.rope.inverse_frequencies)
        return [columns] if _are_whole_heads(columns, head_dim) else None


@dataclass(eq=False)
class Attention(Headwise):
    keeps_state = True

    spec: AttentionSpec

    @property
    def heads(self) -> Heads:
        return Heads(self.spec.head_dim, self.width // self.inputs[1].width)

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        dim, group_size = self.heads
        keys = head_columns((column // (dim * group_size) for column in columns), dim)
        return [columns, keys, keys]


@dataclass(eq=False)
class CausalConv(Columnwise):
    keeps_state = True

    weight: Weight


@dataclass(eq=False)
class GatedDeltaRule(Headwise):
    keeps_state = True

    spec: DeltaRuleSpec

    @property
    def heads(self) -> Heads:
        return Heads(self.spec.value_dim, 1)

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        heads = sorted({column // self.spec.value_dim for column in columns})
        keys = head_columns((self.spec.key_heads[head] for head in heads), self.spec.key_dim)
        return [keys, keys, columns, heads, heads]


AnyNode = TypeVar("AnyNode", bound=Node)


class Graph:
    """A model's nodes in the order of computing, and the one that is its result."""

    def __init__(self, nodes: Sequence[Node], result: Node) -> None:
        self.nodes, self.result = nodes, result
        self.users: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for source in node.inputs:
                self.users[source].append(node)

    def of_type(self, kind: type[AnyNode]) -> list[AnyNode]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def only_user(self, node: Node) -> Node | None:
        """The one node that reads `node`, with which a backend may therefore fuse it."""
        users = self.users[node]
        return users[0] if len(users) == 1 and node is not self.result else None

    def adaptable_layers(self) -> dict[LoraTarget, Linear]:
        """The layers that a LoRA adapter may change. Experts are not among them."""
        layers: list[Linear | None] = [node.layer for node in self.of_type(Product)]
        layers += [x for node in self.of_type(FeedForward) for x in node.mlp[:3]]
        return {layer.lora_target: layer for layer in layers if layer and layer.lora_target}
