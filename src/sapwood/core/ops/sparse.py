"""Attention over some of the past: an indexer's choice of keys, or keys that stand for many tokens.

These ops keep what they read in `CachedRows`, so their state is ordinary Full and Window pages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from sapwood.core.graph import (
    Columns,
    Columnwise,
    Heads,
    Headwise,
    Node,
    Recorder,
    are_whole_heads,
    head_columns,
)
from sapwood.core.ops.rope import Rope
from sapwood.core.ops.rows import Concatenate
from sapwood.core.state import PAGE_TOKENS, Paged
from sapwood.core.weight import Weight


def is_valid_stride(stride: int) -> bool:
    """Whether every page has a place for the same number of groups of `stride` tokens."""
    return stride > 0 and (PAGE_TOKENS % stride == 0 or stride % PAGE_TOKENS == 0)


@dataclass(eq=False)
class CachedRows(Paged, Columnwise):
    """Its input's rows, kept in pages with each head in one run of bytes.

    Row i is that of the last token of the i-th group of `stride` tokens, and lies in that token's
    page. A token sees the rows of the groups that it or an earlier token completed.
    """

    head_dim: int
    stride: int = 1
    window_tokens: int | None = None
    is_quantizable: bool = False  # Whether an 8-bit cache rounds it, as it does keys and values.
    fp8_scale: float = field(default=1.0, repr=False)  # What an FP8 cache divides them by.

    @property
    def window(self) -> int | None:
        return self.window_tokens

    @property
    def rows_per_page(self) -> int:
        return -(-PAGE_TOKENS // self.stride)

    @property
    def page_cells(self) -> int:
        return self.rows_per_page * self.width

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        return [columns] if are_whole_heads(columns, self.head_dim) else None


class Selection(Node):
    """The result of `Ops.select_keys`. Its inputs are the keys, q, and any heads' weights."""

    @property
    def keys(self) -> CachedRows:
        return cast(CachedRows, self.inputs[0])


class KeySource(NamedTuple):
    """Keys and values for `Ops.sparse_attention`, and which of them a token sees."""

    keys: Node
    values: Node | None = None  # If None, a value is the first columns of its key.
    selection: Node | None = None
    stride: int = 1  # Only the last of each so many tokens gives a key.
    window: int | None = None  # A token sees this many keys, its own included.


class CachedSource(NamedTuple):
    """A `KeySource` whose keys and values are in the cache."""

    keys: CachedRows
    values: CachedRows
    selection: Selection | None


@dataclass(frozen=True)
class SparseAttentionSpec:
    head_dim: int
    value_dim: int
    scale: float  # Of each product of a query and a key.
    sinks: Weight | None = None  # For each query head, one more logit, which has no value.
    fp8_scales: tuple[float, float] = field(default=(1.0, 1.0), repr=False)  # As `AttentionSpec`'s.


@dataclass(eq=False)
class SparseAttention(Headwise):
    """Its inputs are q, and then each source's keys, values and selection, if it has one."""

    spec: SparseAttentionSpec
    has_selections: tuple[bool, ...]

    @property
    def sources(self) -> Iterator[CachedSource]:
        rest = iter(self.inputs[1:])
        for has_selection in self.has_selections:
            keys, values = cast(CachedRows, next(rest)), cast(CachedRows, next(rest))
            yield CachedSource(keys, values, cast(Selection, next(rest)) if has_selection else None)

    @property
    def heads(self) -> Heads:
        return Heads(self.spec.value_dim, self.inputs[0].width // self.inputs[1].width)

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        heads = {column // self.spec.value_dim for column in columns}
        kv_heads = {head // self.heads.group_size for head in heads}
        rest = [
            head_columns(kv_heads, x.head_dim) if isinstance(x, CachedRows) else range(x.width)
            for x in self.inputs[1:]
        ]
        return [head_columns(heads, self.spec.head_dim), *rest]


@dataclass(eq=False)
class PoolTokens(Node):
    """Its input has a head for each series of values, and then one for each series of gates."""

    bias: Weight

    @property
    def rows(self) -> CachedRows:
        return cast(CachedRows, self.inputs[0])


@dataclass(eq=False)
class RotateTail(Columnwise):
    head_dim: int
    rope: Rope
    offset: int

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        return [columns] if are_whole_heads(columns, self.head_dim) else None


class SparseOps(Recorder):
    def select_keys(
        self, q: Node, k: Node, head_weights: Node | None, top_k: int, stride: int = 1
    ) -> Node:
        """An indexer: caches k, which has one head, and finds each token's `top_k` best keys.

        A key scores the sum over q's heads of head_weight * relu(q . key), and a tie goes to the
        earlier key. The result has their indices in ascending order, padded with -1.
        """
        if q.width % k.width or (head_weights and head_weights.width * k.width != q.width):
            raise ValueError("an indexer needs whole heads, and a weight for each")
        inputs = self._cache_rows(k, k.width, stride), q, *filter(None, [head_weights])
        return self._record(Selection(inputs, top_k))

    def sparse_attention(
        self, q: Node, sources: Sequence[KeySource], spec: SparseAttentionSpec
    ) -> Node:
        """Caches the sources, and attends causally to all of them in one softmax.

        A selection may have a longer stride than its source. Each of its indices then stands for
        all the keys of a group of tokens, and the keys of an unfinished group are seen as well.
        """
        inputs, kv_width = [q], sources[0].keys.width
        num_kv_heads = kv_width // spec.head_dim
        key_scale, value_scale = spec.fp8_scales
        if not all(source.values for source in sources):  # A row is both a key and a value.
            key_scale = value_scale = max(spec.fp8_scales)
        for keys, values, selection, stride, window in sources:
            fits = keys.width == num_kv_heads * spec.head_dim and q.width % kv_width == 0
            if not fits or (values and values.width != num_kv_heads * spec.value_dim):
                raise ValueError("sparse attention's inputs do not form whole groups of heads")
            if selection and (
                window or not isinstance(selection, Selection) or selection.keys.stride % stride
            ):
                raise ValueError("a selection must be of whole groups of keys that have no window")
            cache = partial(self._cache_rows, stride=stride, window=window, is_quantizable=True)
            own = cache(keys, spec.head_dim, fp8_scale=key_scale)
            inputs += own, cache(values, spec.value_dim, fp8_scale=value_scale) if values else own
            inputs += filter(None, [selection])
        has_selections = tuple(bool(source.selection) for source in sources)
        width = q.width // spec.head_dim * spec.value_dim
        return self._record(SparseAttention(tuple(inputs), width, spec, has_selections))

    def pool_tokens(self, values: Node, gates: Node, bias: Weight, width: int) -> Node:
        """Gives the last token of each group a weighted mean of the group's values, and others 0.

        A column's weights are the softmax of gates + bias over the group. `bias` is [token of a
        group, column]. Inputs of twice the `width` make groups overlap: the mean is then of the
        first half of the columns in the group before, and of the second half in its own.
        """
        num_series = values.width // width
        if num_series not in (1, 2) or {gates.width, bias.shape[1]} != {num_series * width}:
            raise ValueError(f"cannot pool {values.width} columns into {width}")
        both = self._record(Concatenate((values, gates), values.width + gates.width))
        rows = self._cache_rows(both, width, window=num_series * bias.shape[0])
        return self._record(PoolTokens((rows,), width, bias))

    def rotate_tail(self, x: Node, head_dim: int, rope: Rope, offset: int = 0) -> Node:
        """RoPE at position + offset, on neighbouring pairs of each head's last dimensions."""
        if x.width % head_dim or 2 * len(rope.inverse_frequencies) > head_dim:
            raise ValueError(f"RoPE does not fit heads of {head_dim}")
        return self._record(RotateTail((x,), x.width, head_dim, rope, offset))

    def _cache_rows(
        self,
        x: Node,
        head_dim: int,
        stride: int = 1,
        window: int | None = None,
        *,
        is_quantizable: bool = False,
        fp8_scale: float = 1.0,
    ) -> Node:
        if not is_valid_stride(stride) or (window and stride > 1):
            raise ValueError(f"cannot cache a row for each {stride} tokens here")
        rows = CachedRows((x,), x.width, head_dim, stride, window, is_quantizable, fp8_scale)
        return self._record(rows)
