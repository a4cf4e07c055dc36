"""What the rules share: a graph's shards and weights as it is lowered, and a step as it is traced.

Every rank runs one program, so all need the same shapes. A rank with fewer of a node's columns
repeats some of them, and the product that reads those has zeros for them.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from sapwood.backends.jax import rules
from sapwood.backends.jax.pages import Pages
from sapwood.backends.jax.target import AXIS, Target
from sapwood.backends.lowering import LoweringTable
from sapwood.backends.sharding import Shards
from sapwood.core.graph import Graph, Node
from sapwood.core.weight import Indices, Weight

Compute = Callable[..., Any]  # Takes the `Step`, and then the value of each of the node's inputs.


@dataclass(eq=False)
class Parameter:
    """Arrays that stay on the devices. Nothing is read until `load` is called for a rank."""

    shapes: Any  # A tree of one rank's `ShapeDtypeStruct`s.
    load: Callable[[int], Any]


class Group(NamedTuple):
    """A batch as the attention layers of one state group see it."""

    slots: Array  # page id * PAGE_TOKENS + offset in the page; -1 for padding.
    # For each chunk: first row, number of rows, where its table begins in `tables`, 0, end key, 0.
    tiles: Array


@dataclass
class Step:
    """One rank's view of a padded batch, while it is traced. Stateful nodes replace `pool`."""

    parameters: dict[Parameter, Any]
    pool: Array
    tables: Array  # The words of `ResidentTables`.
    max_sequences: int
    table_pages: int
    token_ids: Array
    positions: Array
    rope_positions: Array  # [row, axis]
    reaches: Array  # The last position that each row sees.
    output_rows: Array
    groups: list[Group]
    # For recurrent layers: first row, number of rows, where state_in begins in `tables` or -1,
    # num_replayed, where its (number of tokens, state_out) pairs begin, and how many there are.
    chunks: Array
    input_embeddings: tuple[Array, Array] | None  # Whether each row has one, and the rows.

    def __getitem__(self, parameter: Parameter) -> Any:
        return self.parameters[parameter]

    def rows_of(self, node: Node, by_token: Array) -> Array:
        return by_token[self.output_rows] if node.is_per_output else by_token


@dataclass
class Builder:
    graph: Graph
    shards: list[Shards]
    target: Target
    pages: Pages
    parameters: dict[Hashable, Parameter] = field(default_factory=dict)

    def held(self, node: Node) -> Indices:
        """[rank, column]"""
        return evened([x.held(node) for x in self.shards])

    def weight_rows(self, node: Node) -> list[range] | None:
        return [x.weight_rows[node] for x in self.shards if node in x.weight_rows] or None

    def by_rank(self, values: NDArray[Any]) -> Parameter:
        """Gives each rank its part of the first axis, in 32 bits."""
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        parameter = Parameter(shaped(values.shape[1:], values.dtype), lambda rank: values[rank])
        return self.parameters.setdefault(parameter, parameter)

    def whole(self, values: NDArray[Any]) -> Parameter:
        return self.by_rank(np.stack([values] * self.target.size))

    def vector(self, weight: Weight, columns: Indices | None = None) -> Parameter:
        values = weight.floats()
        return self.whole(values) if columns is None else self.by_rank(values[columns])

    def picker(self, source: Node, wanted: Indices) -> Compute:
        """Takes each rank's `wanted` columns from those that it holds of `source`."""
        pairs = zip(self.shards, wanted, strict=True)
        places = np.stack([np.searchsorted(np.asarray(x.held(source)), y) for x, y in pairs])
        first, count = places[0, 0], places.shape[1]
        if (places == np.arange(first, first + count)).all():
            return lambda _, x: x[:, first : first + count]
        parameter = self.by_rank(places)
        return lambda step, x: x[:, step[parameter]]

    def add_up(self, x: Array) -> Array:
        """The sum of the ranks' partial results."""
        total: Array = lax.psum(x.astype(self.target.dtype), AXIS)  # type: ignore[no-untyped-call]
        return total.astype(np.float32)


def evened(shares: Sequence[Sequence[int]]) -> Indices:
    """[rank, index]. A shorter share repeats from its start."""
    longest = max(map(len, shares))
    return np.stack([np.resize(np.asarray(x), longest) for x in shares])


def shaped(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]


OPS = LoweringTable[Builder, Compute]("jax", rules)
