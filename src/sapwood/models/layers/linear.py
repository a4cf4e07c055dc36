"""Linear layers whose rows are cut or reordered, or whose columns GPTQ has reordered."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood.core.ops import Node, Ops
from sapwood.core.ops.products import Linear
from sapwood.core.weight import Indices


def rows_of(layer: Linear, rows: Indices) -> Linear:
    """A layer of only these rows, in this order. Adapters are cut in the same way."""
    if target := layer.lora_target:
        in_module = np.take(target.rows, rows) if target.rows else rows
        target = replace(target, rows=tuple(in_module.tolist()))
    return Linear(layer.weight.reordered(rows), layer.bias and layer.bias.reordered(rows), target)


def split(layer: Linear, *sizes: int) -> list[Linear]:
    """The layers that a checkpoint has stacked into one."""
    return [rows_of(layer, x) for x in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]


def interleaved_rows(num_heads: int, *sizes: int) -> list[Indices]:
    """The rows of each part of a matrix that holds every part of one head, then of the next."""
    rows = np.arange(num_heads * sum(sizes)).reshape(num_heads, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


def with_lora_target(
    layer: Linear, rows: Indices | None = None, columns: Indices | None = None
) -> Linear:
    """For a layer that a file stores as these rows or columns of the module that adapters know."""
    assert layer.lora_target
    order = [None if x is None else tuple(x.tolist()) for x in (rows, columns)]
    return layer._replace(lora_target=replace(layer.lora_target, rows=order[0], columns=order[1]))


def project(ops: Ops, x: Node, *layers: Linear) -> Sequence[Node]:
    """`ops.linear`, for weights whose columns may be in another order, as GPTQ can leave them."""
    if not share_columns(layers):
        return [project(ops, x, layer)[0] for layer in layers]
    return ops.linear(in_column_order(ops, x, layers[0]), *layers)


def share_columns(layers: Sequence[Linear]) -> bool:
    orders = (layer.weight.columns for layer in layers)
    return len({None if order is None else order.tobytes() for order in orders}) == 1


def in_column_order(ops: Ops, x: Node, layer: Linear) -> Node:
    order = layer.weight.columns
    return x if order is None else ops.take_columns(x, order.tolist())
