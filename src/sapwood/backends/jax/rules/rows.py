"""Lowers row ops."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sapwood.backends.jax.lowering import OPS, Builder, Compute, Step, evened
from sapwood.backends.jax.matrices import add_matrices
from sapwood.core.ops import rows

OPS.rule(rows.HiddenStates)(lambda _, node: lambda _, x: x)
OPS.rule(rows.Concatenate)(lambda _, node: lambda _, *parts: jnp.concatenate(parts, 1))
OPS.rule(rows.TakeColumns)(lambda _, node: lambda _, x: x[:, np.asarray(node.order)])
OPS.rule(rows.Add)(lambda _, node: lambda _, x, y: x + y)
OPS.rule(rows.Scale)(lambda _, node: lambda _, x: x * node.factor)
OPS.rule(rows.Clamp)(lambda _, node: lambda _, x: x.clip(node.low, node.high))
OPS.rule(rows.SoftCap)(lambda _, node: lambda _, x: jnp.tanh(x / node.limit) * node.limit)


@OPS.rule(rows.Embed)
def _embed(b: Builder, node: rows.Embed) -> Compute:
    shares = b.weight_rows(node)
    table = add_matrices(b, [node.table], evened(shares) if shares else None, is_table=True)
    if not shares:
        return lambda step: step[table].take_rows(
            step.positions if node.by_position else step.token_ids
        )
    bounds = b.by_rank(np.array([(x.start, x.stop) for x in shares]))

    def embed(step: Step) -> Array:
        (first, end), ids = step[bounds], step.token_ids
        is_own = (ids >= first) & (ids < end)
        return b.add_up(jnp.where(is_own[:, None], step[table].take_rows(ids - first), 0))

    return embed


@OPS.rule(rows.InputEmbeddings)
def _input_embeddings(_: Builder, node: rows.InputEmbeddings) -> Compute:
    def fill(step: Step, otherwise: Array | float = 0.0) -> Array:
        assert step.input_embeddings
        is_given, given = step.input_embeddings
        return jnp.where(is_given[:, None], given, otherwise)

    return fill


@OPS.rule(rows.OutputRows)
def _output_rows(_: Builder, node: rows.OutputRows) -> Compute:
    return lambda step, x: x if node.inputs[0].is_per_output else x[step.output_rows]


@OPS.rule(rows.Split)
def _split(b: Builder, node: rows.Split) -> Compute:
    return b.picker(node.inputs[0], node.first_column + b.held(node))


@OPS.rule(rows.Multiply)
def _multiply(_: Builder, node: rows.Multiply) -> Compute:
    return lambda _, x, y: (x.reshape(*y.shape, -1) * y[..., None]).reshape(x.shape)


@OPS.rule(rows.ScaleColumns)
def _scale_columns(b: Builder, node: rows.ScaleColumns) -> Compute:
    weight = b.vector(node.weight, b.held(node))
    return lambda step, x: x * step[weight]


@OPS.rule(rows.ScaleByPosition)
def _scale_by_position(_: Builder, node: rows.ScaleByPosition) -> Compute:
    return lambda step, x: x * (1 + node.beta * jnp.log1p(step.positions[:, None] // node.period))


@OPS.rule(rows.RmsNorm)
def _rms_norm(b: Builder, node: rows.RmsNorm) -> Compute:
    """A rank may hold all of the input, and only some columns of the norm."""
    weight, own = b.vector(node.weight), b.held(node)
    is_narrower = own.shape != b.held(node.inputs[0]).shape
    pick: Compute = b.picker(node.inputs[0], own) if is_narrower else lambda _, x: x

    def normalize(step: Step, x: Array) -> Array:
        parts = _normalized(x.reshape(len(x), -1, node.weight.shape[0]), node.eps)
        return jnp.asarray(pick(step, (parts * step[weight]).reshape(x.shape)))

    return normalize


@OPS.rule(rows.LayerNorm)
def _layer_norm(b: Builder, node: rows.LayerNorm) -> Compute:
    weight, bias = b.vector(node.weight), b.vector(node.bias)
    return lambda step, x: _normalized(x - x.mean(1)[:, None], node.eps) * step[weight] + step[bias]


def _normalized(x: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
