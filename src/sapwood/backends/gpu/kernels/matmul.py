"""A Triton product that dequantises tiles of weights as it goes. `formats` defines the planes."""

import triton
import triton.language as tl


@triton.jit
def _read_codes(
    plane: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    bits: tl.constexpr,
    tile_k: tl.constexpr,
) -> tl.tensor:
    """[tile_k, row], reading each word once."""
    per_word: tl.constexpr = 32 // bits
    word = (first // per_word + tl.arange(0, tile_k // per_word))[:, None]
    words = tl.load(plane + word * n + rows, (word * per_word < k) & (rows < n), 0)
    shifts = (tl.arange(0, per_word) * bits)[None, :, None]
    return tl.reshape((words[:, None, :] >> shifts) & ((1 << bits) - 1), [tile_k, rows.shape[1]])


@triton.jit
def _read_factors(
    plane: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    span: tl.constexpr,
) -> tl.tensor:
    return tl.load(plane + columns // span * n + rows, (columns < k) & (rows < n), 0).to(tl.float32)


@triton.jit(do_not_specialize=["m"])
def matmul(
    x: tl.tensor,  # [m, k]
    out: tl.tensor,  # [split, m, n]
    dense: tl.tensor,  # [n, k], or else None and the planes follow.
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    sub_scales: tl.tensor,
    minimums: tl.tensor,
    sub_minimums: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    block: tl.constexpr,
    group: tl.constexpr,
    low_bits: tl.constexpr,
    high_bits: tl.constexpr,
    zero: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    """Grid: (tile of tokens, tile of weight rows, split of k)."""
    tokens = (tl.program_id(0) * tile_m + tl.arange(0, tile_m)).to(tl.int64)[:, None]
    rows = (tl.program_id(1) * tile_n + tl.arange(0, tile_n))[None, :]
    split, num_tiles = tl.program_id(2), tl.cdiv(k, tile_k)
    share = tl.cdiv(num_tiles, tl.num_programs(2))
    sums = tl.zeros([tile_m, tile_n], tl.float32)
    for tile in range(split * share, tl.minimum(num_tiles, (split + 1) * share)):
        first = tile * tile_k
        columns = first + tl.arange(0, tile_k)
        inputs = tl.load(
            x + tokens * k + columns[None, :], (tokens < m) & (columns < k)[None, :], 0
        )
        if dense is not None:
            mask = (columns < k)[:, None] & (rows < n)
            weights = tl.load(dense + rows.to(tl.int64) * k + columns[:, None], mask, 0)
        else:
            codes = _read_codes(low, first, rows, n, k, low_bits, tile_k)
            if high is not None:
                codes |= _read_codes(high, first, rows, n, k, high_bits, tile_k) << low_bits
            groups = (first + tl.arange(0, tile_k // group) * group)[:, None]
            scale = _read_factors(scales, groups, rows, n, k, block)
            if sub_scales is not None:
                scale *= _read_factors(sub_scales, groups, rows, n, k, group)
            offset = scale * zero
            if minimums is not None:
                minimum = _read_factors(minimums, groups, rows, n, k, block)
                offset += minimum * _read_factors(sub_minimums, groups, rows, n, k, group)
            grouped = tl.reshape(codes, [tile_k // group, group, tile_n]).to(tl.float32)
            values = grouped * scale[:, None, :] - offset[:, None, :]
            weights = tl.reshape(values, [tile_k, tile_n]).to(inputs.dtype)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    tl.store(out + (split * m + tokens) * n + rows, sums, (tokens < m) & (rows < n))
