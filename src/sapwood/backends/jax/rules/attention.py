"""Lowers attention and RoPE."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from sapwood.backends.jax.attention import PagedAttention
from sapwood.backends.jax.lowering import OPS, Builder, Compute, Step
from sapwood.core.errors import LoadError
from sapwood.core.ops.attention import Attention, JoinHeads, SharedAttention
from sapwood.core.ops.rope import Rotate
from sapwood.core.ops.rows import InputEmbeddings


@OPS.rule(Rotate)
def _rope(_: Builder, node: Rotate) -> Compute:
    rope, frequencies = node.rope, np.array(node.rope.inverse_frequencies, np.float32)
    magnitudes = np.where(frequencies == 0, 1, rope.magnitude).astype(np.float32)

    def rotate(step: Step, x: Array) -> Array:
        places = (
            step.rope_positions[:, np.array(rope.axes)] if rope.axes else step.positions[:, None]
        )
        angles = step.rows_of(node, places)[:, None] * frequencies
        cos, sin = jnp.cos(angles) * magnitudes, jnp.sin(angles) * magnitudes
        a, b = jnp.split(_heads(x, 2 * len(frequencies)), 2, 2)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], 2).reshape(x.shape)

    return rotate


@OPS.rule(JoinHeads)
def _join_heads(_: Builder, node: JoinHeads) -> Compute:
    return lambda _, *x: jnp.concatenate(list(map(_heads, x, node.dims)), 2).reshape(len(x[0]), -1)


@OPS.rule(Attention)
def _attention(b: Builder, node: Attention) -> Compute:
    layer, attend = b.pages.layers[node], _reader(b, node, node)
    (_, key_dim, value_dim), (key_scale, value_scale) = layer.shape, _scales(b, node)

    def store_and_attend(step: Step, q: Array, k: Array, v: Array, *value_queries: Array) -> Array:
        cells = _heads(k / key_scale, key_dim), _heads(v / value_scale, value_dim)
        step.pool = b.pages.write_tokens(step.pool, layer, step.groups[layer.group].slots, *cells)
        parts = _heads(q, key_dim), *(_heads(x, value_dim) for x in value_queries)
        result: Array = attend(step, jnp.concatenate(parts, 2))
        return result

    return store_and_attend


@OPS.rule(SharedAttention)
def _shared_attention(b: Builder, node: SharedAttention) -> Compute:
    if b.pages.is_encoder:
        raise LoadError("an encoder's layers cannot share a KV cache")
    for shards in b.shards:
        own, stored = (node.source.input_columns(shards.held(x))[1] for x in (node, node.source))
        if own != stored:
            raise LoadError(
                "tensor parallelism splits the layers that share a KV cache differently"
            )
    attend, dim = _reader(b, node, node.source), node.source.spec.head_dim

    def attend_outputs(step: Step, q: Array) -> Array:
        """Each token gets a query: its own, if it is an output. Padding, last, names row 0."""
        rows = step.output_rows
        firsts = jnp.full_like(step.positions, len(rows) - 1).at[rows].min(jnp.arange(len(rows)))
        return jnp.asarray(attend(step, _heads(q[firsts], dim))[rows])

    return attend_outputs if node.is_per_output else lambda step, q: attend(step, _heads(q, dim))


def _reader(b: Builder, node: Attention | SharedAttention, source: Attention) -> Compute:
    """Attends to `source`'s cache, given `node`'s queries as [row, head, dimension]."""
    spec, layer, dim = source.spec, b.pages.layers[source], source.heads.dim
    attention = PagedAttention(spec, b.pages, layer, b.target.dtype, _scales(b, source))
    heads = b.held(node)[:, ::dim] // dim
    sinks = spec.sinks and b.vector(spec.sinks, heads)
    bias = spec.relative_bias and b.by_rank(spec.relative_bias.matrix()[heads])
    may_have_spans = not spec.ignores_spans and any(
        x.inputs for x in b.graph.of_type(InputEmbeddings)
    )

    def attend(step: Step, q: Array) -> Array:
        q = q.reshape(len(q), layer.shape.num_heads, -1, q.shape[2])
        num_chunks = (step.groups[layer.group].tiles[:, 1] > 0).sum()
        reaches = step.positions if spec.ignores_spans else step.reaches
        if spec.window and b.pages.is_encoder:  # An encoder's window has two sides.
            reaches = jnp.minimum(reaches, step.positions + spec.window - 1)
        extras = reaches, step[sinks] if sinks else None, step[bias] if bias else None
        if not layer.uses_kernel:
            out = attention.with_loops(step, q, num_chunks, *extras)
        elif may_have_spans:  # The kernel is causal, so a batch with an image's span takes loops.
            num_looped = num_chunks * (reaches != step.positions).any()
            out = attention.with_kernel(step, q, num_chunks - num_looped)
            out += attention.with_loops(step, q, num_looped, *extras)
        else:
            out = attention.with_kernel(step, q, num_chunks)
        return out.reshape(len(q), -1)

    return attend


def _scales(b: Builder, node: Attention) -> tuple[float, float]:
    key_scale, value_scale = node.spec.fp8_scales if b.pages.cell_dtype.itemsize == 1 else (1, 1)
    if not (0 < key_scale < math.inf and 0 < value_scale < math.inf):
        raise LoadError("the checkpoint has a k_scale or a v_scale that an FP8 cache cannot use")
    return float(key_scale), float(value_scale)


def _heads(x: Array, dim: int) -> Array:
    return x.reshape(len(x), -1, dim)
