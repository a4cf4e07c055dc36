"""Lowers recurrent ops. Each folds one token at a time into an FP32 state.

A layer stores its state, and then the records of the tokens that are pending.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sapwood.backends.jax.lowering import OPS, Builder, Compute, Step
from sapwood.backends.jax.target import AXIS, pad_to
from sapwood.core.ops.recurrent import (
    CausalConv,
    GatedDeltaRule,
    Recurrence,
    ScanNorm,
    ScanSpec,
    SelectiveScan,
    ShortConv,
)
from sapwood.core.state import StateLayout

MAX_PENDING = StateLayout.max_pending

# From the state, a token's record and its row in the batch, the next state and the token's result.
Update = Callable[[Array, Array, Array], tuple[Array, Array]]


@OPS.rule(CausalConv)
def _causal_conv(b: Builder, node: CausalConv) -> Compute:
    channels, num_taps = b.held(node), node.weight.shape[1]
    weight = b.by_rank(node.weight.matrix()[channels].swapaxes(1, 2))
    bias, width = node.bias and b.vector(node.bias, channels), channels.shape[1]
    scan = _scanner(b, (num_taps - 1, width), (width,), (width,))

    def convolve(step: Step, x: Array) -> Array:
        def update(earlier: Array, record: Array, _: Array) -> tuple[Array, Array]:
            taps = jnp.concatenate([earlier, record[None]])
            return taps[1:], (taps * step[weight]).sum(0)

        return scan(step, x, update) + (step[bias] if bias else 0)

    return convolve


def _recurrence(b: Builder, node: Recurrence) -> Compute:
    spec, heads = node.spec, b.held(node.inputs[-1])
    key_dim, dim = spec.key_dim, spec.value_dim
    scan_spec = spec if isinstance(spec, ScanSpec) else None
    pairs = zip(b.held(node.inputs[1])[:, ::key_dim] // key_dim, heads, strict=True)
    key_heads = b.by_rank(
        np.array([[list(x).index(spec.key_heads[i]) for i in y] for x, y in pairs])
    )
    biases = spec.dt_bias.floats().reshape(len(spec.key_heads), -1)
    rates, dt_bias = b.vector(spec.decay_rate, heads), b.by_rank(biases[heads])
    skip, count = scan_spec and b.vector(scan_spec.skip, heads), heads.shape[1]
    bounds = np.cumsum([key_dim, dim, biases.shape[1], 1]).tolist()  # Of a record's parts.
    scan = _scanner(b, (count, key_dim, dim), (count, bounds[-1]), (count, dim))

    def recur(step: Step, q: Array, k: Array, *rest: Array) -> Array:
        q, k = (x.reshape(len(x), -1, key_dim)[:, step[key_heads]] for x in (q, k))
        v, *gates = (x.reshape(len(x), count, -1) for x in rest)
        time_step = jax.nn.softplus(gates[0] + step[dt_bias])
        if scan_spec:
            strength = time_step = time_step.clip(*scan_spec.dt_limits)
        else:
            q, k, strength = _l2_norm(q) * key_dim**-0.5, _l2_norm(k), jax.nn.sigmoid(gates[1])
        decay = jnp.exp(step[rates][:, None] * time_step)

        def update(matrices: Array, record: Array, row: Array) -> tuple[Array, Array]:
            key, value, own_decay, own_strength = jnp.split(record, bounds[:-1], 1)
            matrices *= own_decay[..., None]
            if not scan_spec:
                value -= (key[..., None] * matrices).sum(1)
            matrices += key[..., None] * (value * own_strength)[:, None]
            return matrices, (q[row][..., None] * matrices).sum(1)

        out = scan(step, jnp.concatenate([k, v, decay, strength], 2), update)
        return (out + step[skip][:, None] * v if skip else out).reshape(len(v), -1)

    return recur


OPS.rule(ShortConv)(_causal_conv)
OPS.rule(GatedDeltaRule)(_recurrence)
OPS.rule(SelectiveScan)(_recurrence)


@OPS.rule(ScanNorm)
def _scan_norm(b: Builder, node: ScanNorm) -> Compute:
    columns = b.held(node)
    weight, width = b.vector(node.weight, columns), columns.shape[1]
    is_own = b.by_rank(np.array([np.arange(width) < len(x.held(node)) for x in b.shards]))

    def normalize(step: Step, x: Array) -> Array:
        squares = (jnp.square(x) * step[is_own]).sum(1, keepdims=True)
        if width < node.width:
            squares = lax.psum(squares, AXIS)  # type: ignore[no-untyped-call]
        return x * lax.rsqrt(squares / node.width + node.eps) * jnp.asarray(step[weight])

    return normalize


def _scanner(
    b: Builder,
    state_shape: tuple[int, ...],
    record_shape: tuple[int, ...],
    result_shape: tuple[int, ...],
) -> Callable[[Step, Array, Update], Array]:
    """Makes room for a layer's state, and returns what runs a batch's records through it."""
    pages, num_floats = b.pages, math.prod(state_shape)
    end = num_floats + MAX_PENDING * math.prod(record_shape)
    place = pages.add_state(end)

    def scan(step: Step, records: Array, update: Update) -> Array:
        num_rows, tables = len(records), step.tables
        records = pad_to(records, num_rows + MAX_PENDING)

        def run_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            pool, out = carry
            first, count, source, num_replayed, pairs, num_pairs = step.chunks[index]
            stored = pages.read_state(pool, pages.state_units(tables, source, place))
            stored = jnp.where(source < 0, 0, stored)
            pending = stored[num_floats:end].reshape(MAX_PENDING, *record_shape)

            def fold(token: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                """A negative `token` is a pending one, whose result goes to a spare row."""
                row = jnp.where(token < 0, num_rows, first + token)
                record = jnp.where(token < 0, pending[token + num_replayed], records[row])
                state, result = update(carry[0], record, row)
                return state, lax.dynamic_update_index_in_dim(carry[1], result, row, 0)

            def save(pair: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                pool, state, out, done = carry
                stop, target = tables[pairs + 2 * pair], tables[pairs + 2 * pair + 1]
                state, out = lax.fori_loop(done, stop, fold, (state, out))
                later = lax.dynamic_slice_in_dim(records, first + stop, MAX_PENDING)
                # The rows after this chunk are other requests', and must not reach its pages.
                is_own = stop + jnp.arange(MAX_PENDING)[:, None] < count
                later = jnp.where(is_own, later.reshape(MAX_PENDING, -1), 0)
                floats = jnp.concatenate([state.ravel(), later.ravel()])
                units = pages.state_units(tables, target, place)
                return pages.write_state(pool, units, floats), state, out, stop

            start = pool, stored[:num_floats].reshape(state_shape), out, -num_replayed
            pool, state, out, done = lax.fori_loop(0, num_pairs, save, start)
            return pool, lax.fori_loop(done, count, fold, (state, out))[1]

        num_chunks, out = (step.chunks[:, 1] > 0).sum(), jnp.zeros((num_rows + 1, *result_shape))
        step.pool, out = lax.fori_loop(0, num_chunks, run_chunk, (step.pool, out))
        return jnp.asarray(out[:num_rows])

    return scan


def _l2_norm(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
