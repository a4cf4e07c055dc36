"""Lowers routers and experts. Tokens are sorted by expert, and go through grouped products."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

from sapwood.backends.jax.lowering import OPS, Builder, Compute, Step
from sapwood.backends.jax.matrices import Matrices
from sapwood.backends.jax.rules.products import lower_mlps
from sapwood.backends.jax.target import Target, pad_to, round_up
from sapwood.core.ops.experts import Experts, Route, RouterSpec

SCORINGS: dict[str, Compute] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda x: jnp.sqrt(jax.nn.softplus(x)),
}
TPU_TILE_ROWS, CPU_TILE_ROWS = 128, 8
KERNEL_TILE = 1024  # Of a matrix's rows and columns. Two such tiles of BF16 take 4 MiB of VMEM.


@OPS.rule(Route)
def _route(b: Builder, node: Route) -> Compute:
    spec, scales, by_token = node.spec, b.whole(node.scales()), node.table()
    bias = spec.selection_bias and b.vector(spec.selection_bias)
    table = None if by_token is None else b.whole(by_token)

    def route(step: Step, logits: Array) -> tuple[Array, Array]:
        scores = SCORINGS[spec.scoring](logits)
        if table:
            ids = step[table][step.rows_of(node, step.token_ids)]
        else:
            ids = _choose(scores + step[bias] if bias else scores, spec)
        weights = jnp.take_along_axis(scores, ids, 1)
        if spec.renormalizes:
            weights /= weights.sum(1, keepdims=True) + spec.eps
        return ids, weights * step[scales][ids]

    return route


def _choose(keys: Array, spec: RouterSpec) -> Array:
    if spec.num_groups > 1:
        groups = keys.reshape(len(keys), spec.num_groups, -1)
        best = lax.top_k(lax.top_k(groups, 2)[0].sum(2), spec.top_groups)[1]
        is_kept = (best[:, None] == jnp.arange(spec.num_groups)[:, None]).any(2, keepdims=True)
        keys = jnp.where(is_kept, groups, -np.inf).reshape(keys.shape)
    return lax.top_k(keys, spec.top_k)[1]


@OPS.rule(Experts)
def _experts(b: Builder, node: Experts) -> Compute:
    mlps, is_split = lower_mlps(b, node, node.mlps), bool(b.weight_rows(node))

    def mix(step: Step, x: Array, routing: tuple[Array, Array]) -> Array:
        ids, weights = routing
        order = ids.ravel().argsort()
        owners, sizes = ids.ravel()[order], jnp.bincount(ids.ravel(), length=len(node.mlps))
        multiply = partial(multiply_groups, b.target, owners, sizes)
        results: Array = mlps(step, x[order // ids.shape[1]], multiply, owners)
        total = (results[order.argsort().reshape(ids.shape)] * weights[..., None]).sum(1)
        return b.add_up(total) if is_split else total

    return mix


def multiply_groups(
    target: Target, owners: Array, sizes: Array, matrices: Matrices, x: Array
) -> Array:
    """Each row of `x` times the matrix that `owners` names for it, in ascending order."""
    count, x = len(x), x.astype(target.dtype)
    tile_rows = min(round_up(count, 16), TPU_TILE_ROWS) if target.is_tpu else CPU_TILE_ROWS
    if target.has_kernels and matrices.scales is None:  # The kernel takes no 8-bit weights.
        _, num_rows, num_columns = matrices.codes.shape
        tiling = tile_rows, min(num_columns, KERNEL_TILE), min(num_rows, KERNEL_TILE)
        x = pad_to(x, round_up(count, tile_rows))
        return jnp.asarray(gmm(x, matrices.codes, sizes, tiling=tiling, transpose_rhs=True)[:count])
    x, ends = pad_to(x, count + tile_rows), sizes.cumsum()

    def multiply_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Rows past the group's end are wrong, and the next tile writes over them."""
        row, out = carry
        y = matrices.multiply(
            lax.dynamic_slice_in_dim(x, row, tile_rows), target.dtype, owners[row]
        )
        end = jnp.minimum(row + tile_rows, ends[owners[row]])
        return end, lax.dynamic_update_slice_in_dim(out, y, row, 0)

    out = jnp.zeros((len(x), matrices.codes.shape[1 if matrices.scales is None else 2]))
    return lax.while_loop(lambda c: c[0] < count, multiply_tile, (jnp.int32(0), out))[1][:count]
