"""Attention over the pool: by JAX's ragged paged attention kernel, or by loops in plain XLA.

Both take FP32 queries, [row, KV head, query head, dimension], and give zeros for padding rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from sapwood.backends.jax.lowering import Step
from sapwood.backends.jax.pages import LayerCache, Pages
from sapwood.backends.jax.target import LANES, DType, pad_to, round_up
from sapwood.core.ops.attention import AttentionSpec
from sapwood.core.state import PAGE_TOKENS

# Keys are read this many pages at a time. The kernel's own notes warn of spills with more.
BLOCK_PAGES = 16
KERNEL_QUERIES = 32
KERNEL_TABLE_WORDS = 1 << 17  # The kernel's page tables may take half of the 1 MiB of SMEM.


class PagedAttention(NamedTuple):
    """One layer's way to read the cache."""

    spec: AttentionSpec
    pages: Pages
    layer: LayerCache
    dtype: DType
    scales: tuple[float, float]  # A key or a value is its cell times this.

    def with_kernel(self, step: Step, q: Array, num_chunks: Array) -> Array:
        """Causal. One call takes as many sequences as have room for their tables in SMEM."""
        spec, (num_rows, num_heads, group_size, _) = self.spec, q.shape
        stored, width = self.layer.stored, step.table_pages
        if spec.window:
            width = min(width, round_up((spec.window + num_rows) // PAGE_TOKENS + 2, LANES))
        per_call = max(1, min(num_rows, step.max_sequences, KERNEL_TABLE_WORDS // width))
        tiles = pad_to(step.groups[self.layer.group].tiles, num_rows + per_call)
        q = pad_to(q.astype(self.dtype), num_rows, stored.num_heads, group_size, stored.key_dim)
        q = q.reshape(num_rows, -1, stored.key_dim)
        last_page = len(step.pool) // self.pages.page_units - 1

        def call(index: Array, out: Array) -> Array:
            firsts, counts, tables, _, ends, _ = _rows(tiles, index * per_call, per_call).T
            if spec.window:  # The kernel reads all pages, and those behind the window may be gone.
                num_behind = (ends - counts - spec.window + 1).clip(min=0) // PAGE_TOKENS
                tables, ends = tables + num_behind, ends - num_behind * PAGE_TOKENS
            page_ids = jax.vmap(lambda table: _rows(step.tables, table, width))(tables)
            result = ragged_paged_attention(
                jnp.roll(q, -firsts[0], 0),
                step.pool,
                kv_lens=ends,
                page_indices=page_ids.clip(0, last_page) * self.pages.page_units
                + self.layer.units.start,
                cu_q_lens=jnp.cumulative_sum(counts, include_initial=True),
                num_seqs=(counts > 0).sum(keepdims=True),
                sm_scale=spec.scale,
                sliding_window=spec.window,
                soft_cap=spec.soft_cap or None,
                k_scale=self.scales[0] if step.pool.dtype != self.dtype else None,
                v_scale=self.scales[1] if step.pool.dtype != self.dtype else None,
                num_kv_pages_per_block=BLOCK_PAGES,
                num_queries_per_block=min(num_rows, KERNEL_QUERIES),
            )
            rows = jnp.arange(num_rows)[:, None, None] - firsts[0]
            return jnp.where(
                (rows >= 0) & (rows < counts.sum()), jnp.roll(result, firsts[0], 0), out
            )

        out: Array = lax.fori_loop(0, -(-num_chunks // per_call), call, jnp.zeros_like(q))
        out = out.reshape(num_rows, -1, group_size, stored.key_dim)
        return out[:, :num_heads, :, : self.layer.shape.value_dim].astype(np.float32)

    def with_loops(
        self,
        step: Step,
        q: Array,
        num_chunks: Array,
        reaches: Array,
        sinks: Array | None,
        bias: Array | None,
    ) -> Array:
        """Takes a tile of a chunk's rows at a time. Value queries are at the ends of `q`'s rows."""
        num_rows, tiles = len(q), step.groups[self.layer.group].tiles
        tile_rows = min(128, max(8, num_rows // 8))
        q, positions, reaches = (
            pad_to(x, num_rows + tile_rows) for x in (q.astype(self.dtype), step.positions, reaches)
        )

        def attend_tile(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, row, out = carry
            first, count, table = tiles[index, :3]
            is_real = row + jnp.arange(tile_rows) < first + count
            own_q, own_positions, own_reaches = (
                _rows(x, row, tile_rows) for x in (q, positions, reaches)
            )
            own_reaches = jnp.where(is_real, own_reaches, -1)  # These rows see nothing.
            result = self._tile(step, own_q, table, own_positions, own_reaches, sinks, bias)
            out = lax.dynamic_update_slice_in_dim(out, result, row, 0)
            end = jnp.minimum(row + tile_rows, first + count)
            return index + (end == first + count), end, out

        out = jnp.zeros((*q.shape[:3], self.layer.shape.value_dim))
        start = jnp.int32(0), jnp.int32(0), out
        return lax.while_loop(lambda x: x[0] < num_chunks, attend_tile, start)[2][:num_rows]

    def _tile(
        self,
        step: Step,
        q: Array,
        table: Array,
        positions: Array,
        reaches: Array,
        sinks: Array | None,
        bias: Array | None,
    ) -> Array:
        """A running softmax over blocks of keys, whose bounds are fixed by position."""
        spec, block_keys, (key_scale, value_scale) = (
            self.spec,
            BLOCK_PAGES * PAGE_TOKENS,
            self.scales,
        )
        oldest = (positions - spec.window + 1).clip(min=0) if spec.window else 0 * positions
        first, end = oldest[0], reaches.max() + 1

        def fold(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, mixed = carry
            page_ids = _rows(step.tables, table + block * BLOCK_PAGES, BLOCK_PAGES)
            k, v = (
                x.astype(q.dtype) for x in self.pages.read_tokens(step.pool, self.layer, page_ids)
            )
            keys = block * block_keys + jnp.arange(block_keys)
            v = jnp.where(
                ((keys >= first) & (keys < end))[:, None, None], v, 0
            )  # Others may be NaN.
            scores = _einsum("thgd,khd->hgtk", q[..., : spec.head_dim], k) * key_scale
            if q.shape[3] > spec.head_dim:
                scores += _einsum("thgd,khd->hgtk", q[..., spec.head_dim :], v) * value_scale
            scores *= spec.scale
            if spec.soft_cap:
                scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
            if bias is not None:
                radius = bias.shape[1] // 2
                columns = (keys - positions[:, None]).clip(-radius, radius) + radius
                scores += bias[:, columns].reshape(scores.shape)
            is_seen = (keys >= oldest[:, None]) & (keys <= reaches[:, None])
            scores = jnp.where(is_seen, scores, -np.inf)
            new_top = jnp.maximum(top, scores.max(3, keepdims=True))
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            mixed = mixed * fade + _einsum("hgtk,khd->hgtd", weights.astype(v.dtype), v)
            return new_top, total * fade + weights.sum(3, keepdims=True), mixed

        shape = *q.shape[1:3], len(q), 1
        top, total = jnp.full(shape, -1e30, np.float32), jnp.zeros(shape)
        if sinks is not None:
            top, total = jnp.broadcast_to(sinks.reshape(*shape[:2], 1, 1), shape), total + 1
        start = top, total, jnp.zeros((*shape[:3], self.layer.shape.value_dim))
        _, total, mixed = lax.fori_loop(first // block_keys, -(-end // block_keys), fold, start)
        return jnp.transpose(mixed / jnp.maximum(total, 1e-30) * value_scale, (2, 0, 1, 3))


def _rows(x: Array, first: Any, count: int) -> Array:
    return lax.dynamic_slice_in_dim(x, first, count, allow_negative_indices=False)


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(subscripts, x, y, preferred_element_type=np.float32)
