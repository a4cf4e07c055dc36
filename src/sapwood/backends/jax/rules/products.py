"""Lowers products, MLPs and activations."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sapwood.backends.jax.lowering import OPS, Builder, Compute, Step, evened
from sapwood.backends.jax.matrices import Matrices, add_matrices
from sapwood.core.graph import Node
from sapwood.core.ops.products import (
    Activate,
    Activation,
    ClampedSwiglu,
    FeedForward,
    HeadProduct,
    Linear,
    Mlp,
    Product,
)
from sapwood.core.weight import Indices

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "sigmoid": jax.nn.sigmoid,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "softplus": jax.nn.softplus,
}

Multiply = Callable[[Matrices, Array], Array]


class Layers:
    """Each rank's part of a linear layer, or of the same layer of every expert."""

    def __init__(
        self,
        b: Builder,
        layers: Sequence[Linear],
        rows: Indices | None,
        columns: Sequence[range] | None,
    ) -> None:
        """With a share of the `columns` it gives a partial sum, so only one rank has the bias."""
        self._dtype, self._bias = b.target.dtype, None
        self._matrices = add_matrices(b, [x.weight for x in layers], rows, columns)
        if any(x.bias for x in layers):
            none = np.zeros(layers[0].weight.shape[0], np.float32)
            bias = np.stack([x.bias.floats() if x.bias else none for x in layers])
            parts = [bias if rows is None else bias[:, rows[i]] for i in range(b.target.size)]
            self._bias = b.by_rank(
                np.stack([x * (not columns or not i) for i, x in enumerate(parts)])
            )

    def __call__(
        self, step: Step, x: Array, multiply: Multiply | None = None, ids: Array | int = 0
    ) -> Array:
        """For experts, `ids` has each row's, and `multiply` is a grouped product."""
        matrices: Matrices = step[self._matrices]
        y = multiply(matrices, x) if multiply else matrices.multiply(x, self._dtype)
        return y + step[self._bias][ids] if self._bias else y


@OPS.rule(Activate)
def _activation(_: Builder, node: Activate) -> Compute:
    return lambda _, x: ACTIVATIONS[node.kind](x)


@OPS.rule(Product)
def _linear(b: Builder, node: Product) -> Compute:
    columns = [x.weight_columns[node] for x in b.shards if node in x.weight_columns]
    layer = Layers(b, [node.layer], b.held(node), columns)
    return (lambda step, x: b.add_up(layer(step, x))) if columns else layer


@OPS.rule(HeadProduct)
def _head_linear(b: Builder, node: HeadProduct) -> Compute:
    matrices, dtype = add_matrices(b, [node.weight], b.held(node)), b.target.dtype
    shape = -1, node.width // node.num_heads, node.weight.shape[1]

    def multiply(step: Step, x: Array) -> Array:
        heads = x.astype(dtype).reshape(len(x), -1, shape[2])
        stack = step[matrices].expanded(0, dtype).reshape(shape)
        y = jnp.einsum("thi,hoi->tho", heads, stack, preferred_element_type=np.float32)
        return y.reshape(len(x), -1)

    return multiply


@OPS.rule(FeedForward)
def _mlp(b: Builder, node: FeedForward) -> Compute:
    mlp = lower_mlps(b, node, [node.mlp])
    return (lambda step, x: b.add_up(mlp(step, x))) if b.weight_rows(node) else mlp


def lower_mlps(b: Builder, node: Node, mlps: Sequence[Mlp]) -> Compute:
    """The result is called as `Layers` is, and gives a rank's partial sum."""
    hidden, kind = b.weight_rows(node), mlps[0].activation
    rows = evened(hidden) if hidden else None
    gate = Layers(b, [x.gate for x in mlps], rows, None)
    up = mlps[0].up and Layers(b, [x.up for x in mlps if x.up], rows, None)
    down = Layers(b, [x.down for x in mlps], None, hidden)

    def mlp(step: Step, x: Array, multiply: Multiply | None = None, ids: Array | int = 0) -> Array:
        g, u = gate(step, x, multiply, ids), up(step, x, multiply, ids) if up else jnp.float32(1)
        if isinstance(kind, ClampedSwiglu):
            g, u = g.clip(max=kind.limit), u.clip(-kind.limit, kind.limit) + kind.up_offset
            return down(step, g * jax.nn.sigmoid(kind.alpha * g) * u, multiply, ids)
        return down(step, ACTIVATIONS[kind](g) * u, multiply, ids)

    return mlp
