"""Launches the Triton kernels. Tiles are sized to fit every target's shared memory."""

import math

import torch
from torch import Tensor

from sapwood.backends.gpu.inputs import PAGE_TOKENS, Inputs, tile_tokens
from sapwood.backends.gpu.kernels import attention, matmul, rows, sampling
from sapwood.backends.gpu.kernels.plain import RESULT_WORDS, PlainKernels, Settings, Turns
from sapwood.backends.gpu.matrix import Matrix

MIN_DOT = 16  # The shortest side that tl.dot takes.
MAX_KEY_SPLITS, MAX_PRODUCT_SPLITS = 32, 8
PLANES = ("dense", "low", "high", "scales", "sub_scales", "minimums", "sub_minimums")
FORMAT_CONSTANTS = ("block", "group", "low_bits", "high_bits", "zero")


class FusedKernels(PlainKernels):
    """When `invariant`, no tile and no split depends on the batch, and so no row's bits do."""

    can_capture = True

    def __init__(self, *, invariant: bool, num_processors: int) -> None:
        self._invariant = invariant
        self._full_grid = 2 * num_processors  # Smaller grids are split further, to fill the GPU.

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.format is None and not self._invariant:
            return super().multiply(x, matrix)
        m, n, k = len(x), matrix.num_rows, matrix.num_columns
        tile_m = 64 if self._invariant else MIN_DOT if m <= 32 else 128
        tile_n, tile_k = 64, 64 if x.element_size() == 2 else 32
        grid = (math.ceil(m / tile_m), math.ceil(n / tile_n))
        num_splits = self._num_splits(math.prod(grid), min(MAX_PRODUCT_SPLITS, k // 256))
        out = x.new_empty(num_splits, m, n, dtype=x.dtype if num_splits == 1 else torch.float32)
        matmul.matmul[*grid, num_splits](
            x.contiguous(),
            out,
            *(matrix.planes.get(name) for name in PLANES),
            m,
            n,
            k,
            *(getattr(matrix.format, name, 0) for name in FORMAT_CONSTANTS),
            tile_m,
            tile_n,
            tile_k,
            num_stages=2,
        )
        return out[0] if num_splits == 1 else out.sum(0).to(x.dtype)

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

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        out, width, tile = gate.new_empty(gate.shape), gate.shape[1], 1024
        rows.silu_gate[len(gate), math.ceil(width / tile)](
            gate, up, out, gate.stride(0), up.stride(0), width, tile
        )
        return out

    def turn_and_store(
        self, q: Tensor, k: Tensor, v: Tensor, turns: Turns | None, cache: Tensor, inputs: Inputs
    ) -> Tensor:
        out, dim, tile_heads = q.new_empty(q.shape), cache.shape[4], 8
        num_heads = q.shape[1] // dim
        rows.turn_and_store[len(q), math.ceil(num_heads / tile_heads)](
            *(q, k, v, out, cache, inputs.positions, inputs.slots),
            *(turns or (None, 1.0)),
            *(q.stride(0), k.stride(0), v.stride(0)),
            *(num_heads, cache.shape[2], dim, PAGE_TOKENS, tile_heads, _power_of_2(dim // 2)),
        )
        return out

    def attend(
        self, q: Tensor, cache: Tensor, inputs: Inputs, scale: float, window: int | None
    ) -> Tensor:
        num_kv_heads, dim = cache.shape[2], cache.shape[4]
        group, num_head_rows = q.shape[1] // (num_kv_heads * dim), q.numel() // dim
        tile_group, tile_dim = _power_of_2(group), max(MIN_DOT, _power_of_2(dim))
        num_tokens = tile_tokens(group) if self._invariant else inputs.tile_tokens
        tile_keys = min(64, max(MIN_DOT, 16384 // (tile_dim * q.element_size())))
        num_splits = self._num_splits(len(inputs.tiles) * num_kv_heads, MAX_KEY_SPLITS)

        out = partials = torch.empty_like(q)
        log_sums = None
        if num_splits > 1:
            partials = q.new_empty(num_head_rows, num_splits, dim, dtype=torch.float32)
            log_sums = partials.new_empty(num_head_rows, num_splits)
        attention.attend[len(inputs.tiles), num_kv_heads, num_splits](
            *(q, cache, inputs.tiles, inputs.page_ids, partials, log_sums),
            *(scale * math.log2(math.e), window or 1 << 30),
            *(num_kv_heads, group, dim, PAGE_TOKENS),
            *(tile_group, max(MIN_DOT, num_tokens * tile_group), tile_keys, tile_dim),
            num_stages=2,
        )
        if num_splits > 1:
            attention.join_splits[num_head_rows,](
                partials, log_sums, out, num_splits, dim, MAX_KEY_SPLITS, tile_dim
            )
        return out

    def draw(self, logits: Tensor, adjusted: Tensor, settings: Settings) -> Tensor:
        results = logits.new_empty(len(logits), RESULT_WORDS, dtype=torch.int32)
        size = logits.shape[1]
        tile = min(8192, _power_of_2(size))
        sampling.draw[len(logits),](
            *(logits, None if adjusted is logits else adjusted, *settings, results),
            *(size, RESULT_WORDS, tile),
            num_warps=_warps(tile),
            enable_fp_fusion=False,  # Each pass must compute a token's weight the same way.
        )
        return results

    def _num_splits(self, num_programs: int, most: int) -> int:
        return 1 if self._invariant else max(1, min(most, self._full_grid // num_programs))


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _warps(tile: int) -> int:
    return max(1, min(16, tile // 512))
