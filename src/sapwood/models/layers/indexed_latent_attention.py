"""DeepSeek's sparse attention (DSA): latent attention over the tokens that an indexer selects."""

from dataclasses import dataclass, replace

from sapwood.core.ops import Node, Ops
from sapwood.core.ops.products import Linear
from sapwood.core.ops.rope import Rope
from sapwood.core.ops.sparse import KeySource, Selection, SparseAttentionSpec
from sapwood.models.layers.latent_attention import LatentAttention
from sapwood.models.layers.linear import project, rows_of
from sapwood.models.layers.norm import LayerNorm, read_layer_norm
from sapwood.models.layers.rope import rope_order
from sapwood.models.scope import Scope

NORM_EPS = 1e-6


@dataclass(frozen=True)
class TokenIndexer:
    """Selects each token's best keys. Positive factors change no ranking, so it applies none."""

    q: Linear
    k: Linear
    head_weights: Linear
    k_norm: LayerNorm
    rope: Rope
    top_k: int

    def __call__(self, ops: Ops, x: Node, q_source: Node) -> Node:
        [q], (k, weights) = (
            project(ops, q_source, self.q),
            project(ops, x, self.k, self.head_weights),
        )
        q, k = ops.rope(q, self.rope), ops.rope(self.k_norm(ops, k), self.rope)
        return ops.select_keys(q, k, weights, self.top_k)


@dataclass(frozen=True)
class IndexedLatentAttention:
    """DSA as a `Mixer`. A layer with no indexer uses the selection of the last one that has."""

    attention: LatentAttention
    indexer: TokenIndexer | None

    @property
    def out(self) -> Linear:
        return self.attention.out

    def mix(self, ops: Ops, x: Node) -> Node:
        attention, inputs = self.attention, self.attention.project(ops, x)
        if self.indexer:
            selection = self.indexer(ops, x, inputs.q_source)
        else:
            selection = next(node for node in reversed(ops.nodes) if isinstance(node, Selection))
        q = ops.join_heads(inputs.q_latent, inputs.q_rope, attention.num_heads)
        keys = ops.concatenate(inputs.latent, inputs.k_rope)
        dims = keys.width, inputs.latent.width
        spec = SparseAttentionSpec(*dims, attention.scale, fp8_scales=attention.fp8_scales)
        mixed = ops.sparse_attention(q, [KeySource(keys, selection=selection)], spec)
        return ops.head_linear(mixed, attention.v_up, attention.num_heads)


def read_token_indexer(scope: Scope, rope: Rope, *, rope_interleaved: bool) -> TokenIndexer:
    """`rope` is attention's, which turns as many of the first dimensions of the indexer's heads."""
    config, frequencies = scope.config, rope.inverse_frequencies
    num_heads, dim = config.size("index_n_heads"), config.size("index_head_dim")
    if dim % 2 or dim < 2 * len(frequencies):
        raise config.invalid("index_head_dim", f"an even number, at least {2 * len(frequencies)}")
    rope = replace(rope, inverse_frequencies=frequencies + (0.0,) * (dim // 2 - len(frequencies)))
    q = scope.linear("wq_b", num_heads * dim, config.size("q_lora_rank"))
    k, norm = scope.linear("wk", dim, scope.width), read_layer_norm(scope / "k_norm", dim, NORM_EPS)
    q_order, order = (rope_order(rope, rope_interleaved, x) for x in (num_heads * dim, dim))
    return TokenIndexer(
        rows_of(q, q_order),
        rows_of(k, order),
        scope.linear("weights_proj", num_heads, scope.width),
        LayerNorm(norm.weight.reordered(order), norm.bias.reordered(order), norm.eps),
        rope,
        config.size("index_topk"),
    )
