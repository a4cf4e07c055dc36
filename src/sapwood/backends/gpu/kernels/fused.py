"""Launches the Triton kernels. Tiles are sized to fit every target's shared memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.backends.gpu.adapters import RANK_TILE, StackedLora
from sapwood.backends.gpu.formats import Format
from sapwood.backends.gpu.inputs import BatchInputs
from sapwood.backends.gpu.kernels import attention, low_rank, matmul, recurrent, rows, sampling
from sapwood.backends.gpu.kernels.plain import (
    RESULT_WORDS,
    PlainKernels,
    RopeTable,
    SamplingSettings,
)
from sapwood.backends.gpu.kernels.plain_recurrent import DeltaRule
from sapwood.backends.gpu.matrix import Matrix
from sapwood.backends.gpu.pages import LayerCache, LayerState
from sapwood.backends.packing import ADAPTER_ROWS, PAGE_TOKENS, tile_tokens
from sapwood.backends.sharing import MAX_LEVELS
from sapwood.core.ops import Activation

LOG2_E = math.log2(math.e)
TILE_N = 64
MIN_DOT = 16  # The shortest side that tl.dot takes.
MAX_KEY_SPLITS, MAX_PRODUCT_SPLITS = 32, 8
# Even in a full grid, decoding splits a long context, so that one stream does not hold up the rest.
LONG_SPLITS, LONG_SPLIT_KEYS = 4, 1024
PLANES = ("dense", "low", "high", "scales", "sub_scales", "minimums", "sub_minimums")
FORMAT_CONSTANTS = ("block", "group", "low_bits", "high_bits", "zero")


class FusedKernels(PlainKernels):
    """The Triton kernels. When `invariant`, no tile, no split and so no bit depends on a batch."""

    can_capture = True

    def __init__(self, *, invariant: bool, num_processors: int) -> None:
        self._invariant = invariant
        self._full_grid = 2 * num_processors  # Smaller grids are split further, to fill the GPU.

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix.format, Format) and not self._invariant:
            return super().multiply(x, matrix)
        tile_m = self._tile_m(len(x))
        num_tiles = math.ceil(len(x) / tile_m)
        num_programs = num_tiles * math.ceil(matrix.num_rows / TILE_N)
        num_splits = self._num_splits(
            num_programs, min(MAX_PRODUCT_SPLITS, matrix.num_columns // 256)
        )
        dtype = x.dtype if num_splits == 1 else torch.float32
        out = x.new_empty(num_splits, len(x), matrix.num_rows, dtype=dtype)
        _launch_product(x, matrix, out, None, num_tiles, tile_m)
        return out[0] if num_splits == 1 else out.sum(0).to(x.dtype)

    def multiply_groups(self, x: Tensor, matrices: Matrix, counts: Tensor) -> Tensor:
        tile_m = self._tile_m(len(x) // len(counts))
        ends, num_tiles = counts.cumsum(0), (counts + tile_m - 1) // tile_m
        tile_ends = num_tiles.cumsum(0)
        tiles = torch.arange(min(len(x), len(x) // tile_m + len(counts)), device=x.device)
        owners = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=len(counts) - 1)
        firsts = (ends - counts - (tile_ends - num_tiles) * tile_m)[owners] + tiles * tile_m
        groups = torch.stack([firsts, ends[owners], owners], 1).int()
        out = x.new_empty(1, len(x), matrices.num_rows // len(counts))
        _launch_product(x, matrices, out, groups, len(groups), tile_m)
        return out[0]

    def add_lora(self, x: Tensor, out: Tensor, lora: StackedLora, tiles: Tensor) -> None:
        max_rank, num_splits = lora.a.shape[1], min(MAX_PRODUCT_SPLITS, -(-x.shape[1] // 512))
        shrunk = x.new_empty(len(x), num_splits, max_rank, dtype=torch.float32)
        sizes = max_rank, num_splits, ADAPTER_ROWS, RANK_TILE, 128
        low_rank.shrink[len(tiles), max_rank // RANK_TILE, num_splits](
            x, lora.a, lora.ranks, tiles, shrunk, x.stride(0), lora.a.stride(0), x.shape[1], *sizes
        )
        width = out.shape[1]
        low_rank.expand[len(tiles), math.ceil(width / sizes[-1])](
            out, lora.b, lora.ranks, tiles, shrunk, out.stride(0), lora.b.stride(0), width, *sizes
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, None, weight, eps)

    def add_norm(self, a: Tensor, b: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = a.new_empty(a.shape)
        return total, self._norm(a, b, total, weight, eps)

    def _norm(
        self, x: Tensor, addend: Tensor | None, total: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        out, width = x.new_empty(x.shape), len(weight)
        strides = x.stride(0), 0 if addend is None else addend.stride(0)
        tile = _power_of_2(width)
        rows.rms_norm[len(x), x.shape[1] // width](
            x, addend, weight, total, out, *strides, eps, width, tile, num_warps=_warps(tile)
        )
        return out

    def activate(self, kind: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
        out, width, tile = gate.new_empty(gate.shape), gate.shape[1], 1024
        strides = gate.stride(0), 0 if up is None else up.stride(0)
        rows.activate[len(gate), math.ceil(width / tile)](
            gate, up, out, *strides, width, kind, tile
        )
        return out

    def rope_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: RopeTable | None,
        cache: LayerCache,
        inputs: BatchInputs,
    ) -> Tensor:
        out, dim, tile_heads = q.new_empty(q.shape), cache.cells.shape[4], 8
        num_heads = q.shape[1] // dim
        rows.rope_and_store[len(q), math.ceil(num_heads / tile_heads)](
            *(q, k, v, out, *cache, inputs.positions, inputs.slots),
            *(rope or (None, 1.0)),
            *(q.stride(0), k.stride(0), v.stride(0)),
            *(_page_bytes(cache), num_heads, cache.cells.shape[2]),
            *(dim, PAGE_TOKENS, tile_heads, _power_of_2(dim // 2)),
        )
        return out

    def attend(
        self,
        q: Tensor,
        cache: LayerCache,
        inputs: BatchInputs,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
    ) -> Tensor:
        num_kv_heads, dim = cache.cells.shape[2], cache.cells.shape[4]
        group, num_head_rows = q.shape[1] // (num_kv_heads * dim), q.numel() // dim
        tile_group, tile_dim = _power_of_2(group), max(MIN_DOT, _power_of_2(dim))
        tile_keys = min(64, max(MIN_DOT, 16384 // (tile_dim * q.element_size())))
        own_splits, min_keys = self._num_splits(len(inputs.tiles) * num_kv_heads, MAX_KEY_SPLITS), 1
        if inputs.tile_tokens == 1 and own_splits < LONG_SPLITS and not self._invariant:
            own_splits, min_keys = LONG_SPLITS, LONG_SPLIT_KEYS // own_splits
        shared_splits = 0 if len(inputs.shared_tiles) == 0 else 8 if len(q) <= 64 else 2
        num_parts = own_splits + MAX_LEVELS * shared_splits

        out = partials = torch.empty_like(q)
        log_sums = None
        if num_parts > 1:
            partials = q.new_empty(num_head_rows, num_parts, dim, dtype=torch.float32)
            log_sums = partials.new_empty(num_head_rows, num_parts)

        def launch(tiles: Tensor, num_tokens: int, first: int, splits: int, least: int) -> None:
            attention.attend[len(tiles), num_kv_heads, splits](
                *(
                    q,
                    *cache,
                    inputs.positions,
                    inputs.reaches,
                    tiles,
                    inputs.page_ids,
                    partials,
                    log_sums,
                ),
                *(scale * LOG2_E, soft_cap and soft_cap * LOG2_E),
                *(window or 1 << 30, first, num_parts, least),
                *(_page_bytes(cache), num_kv_heads, group, dim, PAGE_TOKENS),
                *(tile_group, max(MIN_DOT, num_tokens * tile_group), tile_keys, tile_dim),
                num_stages=2,
            )

        if shared_splits and log_sums is not None:
            log_sums.fill_(-math.inf)  # A row may share at only some levels, or at none.
            launch(inputs.shared_tiles, tile_tokens(group), own_splits, shared_splits, 1)
        own_tokens = tile_tokens(group) if self._invariant else inputs.tile_tokens
        launch(inputs.tiles, own_tokens, 0, own_splits, min_keys)
        if num_parts > 1:
            attention.join_parts[num_head_rows,](
                partials, log_sums, out, num_parts, dim, _power_of_2(num_parts), tile_dim
            )
        return out

    def causal_conv(
        self, x: Tensor, weight: Tensor, state: LayerState, inputs: BatchInputs
    ) -> Tensor:
        out, (num_taps, width), tile = x.new_zeros(x.shape), weight.shape, (8, 128)
        recurrent.causal_conv[len(inputs.chunks), math.ceil(width / tile[1])](
            *(x, weight, out, inputs.chunks, inputs.page_ids, *state, x.stride(0)),
            *(state.pool.shape[1], width, num_taps, *tile),
            enable_fp_fusion=False,
        )
        return out

    def gated_delta_rule(
        self, tensors: Sequence[Tensor], rule: DeltaRule, state: LayerState, inputs: BatchInputs
    ) -> Tensor:
        out, num_heads = tensors[2].new_zeros(tensors[2].shape), len(rule.key_heads)
        tile = _power_of_2(rule.key_dim), min(32, _power_of_2(rule.value_dim))
        grid = len(inputs.chunks), num_heads, math.ceil(rule.value_dim / tile[1])
        recurrent.gated_delta_rule[grid](
            *(*tensors, out, rule.key_heads, rule.decay_rate, rule.dt_bias),
            *(inputs.chunks, inputs.page_ids, *state, *(x.stride(0) for x in tensors)),
            *(rule.key_dim**-0.5, state.pool.shape[1], num_heads, rule.key_dim, rule.value_dim),
            *tile,
            enable_fp_fusion=False,
        )
        return out

    def sample(self, logits: Tensor, adjusted: Tensor, settings: SamplingSettings) -> Tensor:
        results = logits.new_empty(len(logits), RESULT_WORDS, dtype=torch.int32)
        size = logits.shape[1]
        tile = min(8192, _power_of_2(size))
        sampling.sample[len(logits),](
            *(logits, None if adjusted is logits else adjusted, *settings, results),
            *(size, RESULT_WORDS, tile),
            num_warps=_warps(tile),
            enable_fp_fusion=False,  # Each pass must compute a token's weight the same way.
        )
        return results

    def _tile_m(self, num_tokens: int) -> int:
        return 64 if self._invariant else MIN_DOT if num_tokens <= 32 else 128

    def _num_splits(self, num_programs: int, most: int) -> int:
        return 1 if self._invariant else max(1, min(most, self._full_grid // num_programs))


def _launch_product(
    x: Tensor, matrix: Matrix, out: Tensor, groups: Tensor | None, num_tiles: int, tile_m: int
) -> None:
    fused = matrix.format if isinstance(matrix.format, Format) else None
    planes = matrix.planes if fused else {"dense": matrix.expanded(x.dtype)}
    (num_splits, m, n), tile_k = out.shape, 64 if x.element_size() == 2 else 32
    matmul.matmul[num_tiles, math.ceil(n / TILE_N), num_splits](
        *(x.contiguous(), out, groups, *(planes.get(name) for name in PLANES)),
        *(m, n, matrix.num_columns, matrix.num_rows),
        *(getattr(fused, name, 0) for name in FORMAT_CONSTANTS),
        *(min(fused.group, tile_k) if fused else 0, tile_m, TILE_N, tile_k),
        num_stages=2,
    )


def _page_bytes(cache: LayerCache) -> int:
    return cache.cells.stride(0) * cache.cells.element_size()


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _warps(tile: int) -> int:
    return max(1, min(16, tile // 512))
