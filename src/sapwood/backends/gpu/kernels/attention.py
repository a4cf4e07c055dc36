"""Triton kernels for paged attention, over any mix of prefill and decode."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["window"])
def attend(
    q: tl.tensor,  # [row, head, dimension], as is `out`.
    cache: tl.tensor,
    tiles: tl.tensor,
    page_ids: tl.tensor,
    out: tl.tensor,  # With splits: [row, head, split, dimension], each split normalised by itself.
    log_sums: tl.tensor,  # With splits: [row, head, split]. Otherwise None.
    scale: tl.tensor,  # Gives scores in base 2.
    window: tl.tensor,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    page_tokens: tl.constexpr,
    tile_group: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    """Grid: (tile of tokens, KV head, split of the keys).

    The heads that share a KV head go through its keys together. Tiles of keys are fixed by absolute
    position, and one that a query cannot see leaves its sums untouched, so without splits a query
    has the same bits in any tile.
    """
    tile, kv_head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 1)
    if count == 0:
        return
    start, table = tl.load(tile + 2), page_ids + tl.load(tile + 3)
    token = tl.arange(0, tile_queries) // tile_group
    member = tl.arange(0, tile_queries) % tile_group
    d = tl.arange(0, tile_dim)[None, :]
    is_query = (token < count) & (member < group)
    head_row = ((tl.load(tile) + token).to(tl.int64) * num_kv_heads + kv_head) * group + member
    queries = tl.load(q + head_row[:, None] * dim + d, is_query[:, None] & (d < dim), 0)

    num_splits, end = tl.num_programs(2), start + count
    begin = tl.maximum(start - window + 1, 0) // tile_keys * tile_keys
    share = tl.cdiv(end - begin, num_splits * tile_keys) * tile_keys
    begin += split * share
    end = tl.minimum(end, begin + share)

    top = tl.full([tile_queries], -1e30, tl.float32)
    sums = tl.zeros([tile_queries], tl.float32)
    mixed = tl.zeros([tile_queries, tile_dim], tl.float32)
    for first in range(begin, end, tile_keys):
        key = first + tl.arange(0, tile_keys)
        page = tl.load(table + key // page_tokens, key < end, 0).to(tl.int64)
        slot = (page * 2 * num_kv_heads + kv_head) * page_tokens + key % page_tokens
        keys = cache + slot[:, None] * dim + d
        written = (key < end)[:, None] & (d < dim)  # Other slots may hold anything.
        scores = tl.dot(queries, tl.trans(tl.load(keys, written, 0)), input_precision="ieee")
        distance = (start + token)[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores * scale, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(keys + num_kv_heads * page_tokens * dim, written, 0)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee"
        )
        sums = sums * kept + tl.sum(weights, 1)
        top = new_top

    sums = tl.maximum(sums, 1.0)  # Less only if the query sees none of this split.
    record = head_row * num_splits + split
    tl.store(out + record[:, None] * dim + d, mixed / sums[:, None], is_query[:, None] & (d < dim))
    if log_sums is not None:
        tl.store(log_sums + record, top + tl.log2(sums), is_query)


@triton.jit(do_not_specialize=["num_splits"])
def join_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    dim: tl.constexpr,
    tile_splits: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    """Grid: (row and head)."""
    head_row = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, tile_splits), tl.arange(0, tile_dim)
    record, is_split = head_row * num_splits + split, split < num_splits
    logs = tl.load(log_sums + record, is_split, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mask = is_split[:, None] & (d < dim)[None, :]
    values = tl.load(partials + record[:, None] * dim + d[None, :], mask, 0)
    tl.store(
        out + head_row * dim + d, tl.sum(values * weights[:, None], 0) / tl.sum(weights), d < dim
    )
