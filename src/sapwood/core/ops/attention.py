"""Softmax attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.core.graph import (
    Columns,
    Columnwise,
    Heads,
    Headwise,
    Node,
    Recorder,
    added,
    are_whole_heads,
    head_columns,
)
from sapwood.core.state import PAGE_TOKENS, Paged
from sapwood.core.weight import Weight


@dataclass(frozen=True)
class AttentionSpec:
    """The settings of one attention layer."""

    head_dim: int  # Of queries and keys.
    scale: float  # Of each product of a query and a key.
    window: int | None = None  # A token sees this many keys, its own included.
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    value_dim: int | None = added(None)  # Of values and of the result, if it is not head_dim.
    # For each query head, one more score in every softmax, whose value is zero.
    sinks: Weight | None = added(None)
    # [query head, 2 * radius + 1]. Column `radius + key's position - query's` is added to a score,
    # after its scale and cap. Keys beyond the radius take the first or the last column.
    relative_bias: Weight | None = added(None)
    ignores_spans: bool = added(False)  # Whether it is causal even within a chunk's spans.
    # What an FP8 cache divides keys and values by. Other caches ignore it, so the fingerprint
    # covers it only through its trial run.
    fp8_scales: tuple[float, float] = field(default=(1.0, 1.0), repr=False)


@dataclass(eq=False)
class Attention(Headwise, Paged):
    """The result of `Ops.attention`. Its inputs are q, k, v and any value queries."""

    spec: AttentionSpec

    @property
    def window(self) -> int | None:
        return self.spec.window

    @property
    def page_cells(self) -> int:
        return PAGE_TOKENS * (self.inputs[1].width + self.inputs[2].width)

    @property
    def heads(self) -> Heads:
        q, k, *_ = self.inputs
        return Heads(self.spec.value_dim or self.spec.head_dim, q.width // k.width)

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        (value_dim, group_size), dim = self.heads, self.spec.head_dim
        heads = {column // value_dim for column in columns}
        kv_heads = {head // group_size for head in heads}
        kv = head_columns(kv_heads, dim), head_columns(kv_heads, value_dim)
        return [head_columns(heads, dim), *kv, columns][: len(self.inputs)]


@dataclass(eq=False)
class SharedAttention(Headwise):
    """The result of `Ops.shared_attention`. Its one input is q."""

    source: Attention

    @property
    def heads(self) -> Heads:
        return self.source.heads

    def input_columns(self, columns: Columns) -> Sequence[Columns]:
        return self.source.input_columns(columns)[:1]


@dataclass(eq=False)
class JoinHeads(Columnwise):
    num_heads: int

    @property
    def dims(self) -> list[int]:
        return [x.width // self.num_heads for x in self.inputs]

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        dim = sum(self.dims)
        if not are_whole_heads(columns, dim):
            return None
        return [head_columns((column // dim for column in columns), x) for x in self.dims]


class AttentionOps(Recorder):
    def join_heads(self, a: Node, b: Node, num_heads: int) -> Node:
        """Concatenates each head of `a` with that of `b`."""
        if a.width % num_heads or b.width % num_heads:
            raise ValueError(f"widths {a.width} and {b.width} are not {num_heads} heads each")
        return self._record(JoinHeads((a, b), a.width + b.width, num_heads))

    def attention(
        self, q: Node, k: Node, v: Node, spec: AttentionSpec, value_queries: Node | None = None
    ) -> Node:
        """Caches k and v, and attends causally, except within a chunk's spans.

        In an encoder, a window limits the keys after a token as well as those before it.

        With `value_queries`, a score is q . k + value_queries . v before its scale. Latent
        attention's latent is thus part of the key and all of the value, and is stored once, as v.
        """
        dim, value_dim = spec.head_dim, spec.value_dim or spec.head_dim
        num_heads, width = q.width // dim, q.width // dim * value_dim
        if k.width % dim or q.width % k.width or v.width != k.width // dim * value_dim:
            raise ValueError("attention's inputs do not form whole groups of heads")
        if value_queries and value_queries.width != width:
            raise ValueError(f"attention's value queries must have width {width}")
        if any(x.shape[0] != num_heads for x in (spec.sinks, spec.relative_bias) if x):
            raise ValueError(f"attention's sinks and bias must cover its {num_heads} heads")
        inputs = (q, k, v, value_queries) if value_queries else (q, k, v)
        return self._record(Attention(inputs, width, spec))

    def shared_attention(self, q: Node, source: Node) -> Node:
        """Attends to the keys and values that `source` has cached, under its spec.

        `source` is a result of `attention`. `q` may have only the output rows.
        """
        if not isinstance(source, Attention) or len(source.inputs) > 3:
            raise ValueError("only plain attention has a cache to share")
        if q.width != source.inputs[0].width:
            raise ValueError("layers that share a cache must have the same heads")
        return self._record(SharedAttention((q,), source.width, source))
