"""Ops that make a token's row, or work on that row alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from sapwood.core.graph import Columns, Columnwise, Node, Recorder, are_whole_heads
from sapwood.core.ops.products import Product
from sapwood.core.weight import Weight


@dataclass(eq=False)
class Embed(Node):
    table: Weight
    by_position: bool


class InputEmbeddings(Node):
    pass


class HiddenStates(Node):
    pass


class OutputRows(Columnwise):
    keeps_output_rows = True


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
    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        if self.inputs[1].width == 1:
            return [columns, [0]]
        run = self.width // self.inputs[1].width
        factors = sorted({column // run for column in columns})
        return [columns, factors] if are_whole_heads(columns, run) else None


@dataclass(eq=False)
class Scale(Columnwise):
    factor: float


@dataclass(eq=False)
class ScaleColumns(Columnwise):
    weight: Weight


@dataclass(eq=False)
class ScaleByPosition(Columnwise):
    beta: float
    period: int


@dataclass(eq=False)
class Clamp(Columnwise):
    low: float
    high: float


@dataclass(eq=False)
class SoftCap(Columnwise):
    limit: float


@dataclass(eq=False)
class RmsNorm(Columnwise):
    weight: Weight
    eps: float

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        """For a norm across a product's heads, each rank computes all of the product, and keeps
        its own columns of the norm. The heads that read them can then still be divided.
        """
        if are_whole_heads(columns, self.weight.shape[0]):
            return [columns]
        return [range(self.width)] if isinstance(self.inputs[0], Product) else None


@dataclass(eq=False)
class LayerNorm(Node):
    weight: Weight
    bias: Weight
    eps: float


class RowOps(Recorder):
    def embed(self, table: Weight, *, by_position: bool = False) -> Node:
        """Each token's row of `table`: that of its id, or that of its position."""
        return self._record(Embed((), table.shape[1], table, by_position))

    def input_embeddings(self, width: int, otherwise: Node | None = None) -> Node:
        """The rows that the batch brings. Tokens that have none get `otherwise`'s, or zeros."""
        return self._record(InputEmbeddings((otherwise,) if otherwise else (), width))

    def hidden_states(self, x: Node) -> None:
        """Lets the caller read `x` after each step. A model exposes at most one tensor."""
        self._record(HiddenStates((x,), x.width))

    def output_rows(self, x: Node) -> Node:
        """Keeps only the rows that are sampled from."""
        return self._record(OutputRows((x,), x.width))

    def concatenate(self, *parts: Node) -> Node:
        return self._record(Concatenate(parts, sum(part.width for part in parts)))

    def split(self, x: Node, *widths: int) -> list[Node]:
        """Cuts `x` into runs of consecutive columns."""
        if sum(widths) != x.width:
            raise ValueError(f"cannot split {x.width} columns into {widths}")
        parts: list[Split] = []
        for width, end in zip(widths, accumulate(widths), strict=True):
            parts.append(Split((x,), width, end - width, parts))
        return [self._record(part) for part in parts]

    def take_columns(self, x: Node, order: Sequence[int]) -> Node:
        """Column i of the result is column `order[i]` of `x`."""
        return self._record(TakeColumns((x,), len(order), order))

    def add(self, a: Node, b: Node) -> Node:
        return self._record(Add((a, b), a.width))

    def multiply(self, a: Node, b: Node) -> Node:
        """Element by element. Each column of a narrower `b` scales a run of `a`, such as a head."""
        if a.width % b.width:
            raise ValueError(f"cannot multiply {a.width} columns by {b.width}")
        return self._record(Multiply((a, b), a.width))

    def scale(self, x: Node, factor: float) -> Node:
        return self._record(Scale((x,), x.width, factor))

    def scale_columns(self, x: Node, weight: Weight) -> Node:
        """Multiplies each row by a vector, element by element."""
        if weight.shape != (x.width,):
            raise ValueError(f"cannot scale {x.width} columns by a {weight.shape} weight")
        return self._record(ScaleColumns((x,), x.width, weight))

    def scale_by_position(self, x: Node, beta: float, period: int) -> Node:
        """x * (1 + beta * log(1 + position // period))"""
        if x.is_per_output:
            raise ValueError("scaling by position needs a row for each token")
        return self._record(ScaleByPosition((x,), x.width, beta, period))

    def clamp(self, x: Node, low: float, high: float) -> Node:
        return self._record(Clamp((x,), x.width, low, high))

    def soft_cap(self, x: Node, limit: float) -> Node:
        """limit * tanh(x / limit)"""
        return self._record(SoftCap((x,), x.width, limit))

    def rms_norm(self, x: Node, weight: Weight, eps: float, group_size: int | None = None) -> Node:
        """Normalises each run of len(weight) values: the whole row, or each head.

        With a `group_size`, the runs are of that size, and the weight covers the whole row.
        """
        if group_size and group_size != weight.shape[0]:
            ones = Weight.of(weight.name, np.ones(group_size, np.float32))
            return self.scale_columns(self.rms_norm(x, ones, eps), weight)
        return self._record(RmsNorm((x,), x.width, weight, eps))

    def layer_norm(self, x: Node, weight: Weight, bias: Weight, eps: float) -> Node:
        return self._record(LayerNorm((x,), x.width, weight, bias, eps))
