"""Linear layers whose rows are cut or reordered, or whose columns GPTQ has reordered."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood.core.ops import Linear, Node, Ops
from sapwood.core.weight import Indices


def rows_of(layer: Linear, rows: Indices) -> Linear:
    """A layer of only these rows, in this order. Adapters are cut in the same way."""
    if site := layer.site:
        site = replace(site, rows=tuple((np.take(site.rows, rows) if site.rows else rows).tolist()))
    return Linear(layer.weight.reordered(rows), layer.bias and layer.bias.reordered(rows), site)


def split(layer: Linear, *sizes: int) -> list[Linear]:
    """The layers that a checkpoint has stacked into one."""
    return [rows_of(layer, x) for x in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]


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
