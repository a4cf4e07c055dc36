"""Multi-head latent attention (MLA), which caches one small latent for all of a token's heads.

A head's key and value are projections of the latent, and are never computed. The key's projection
is applied to the query instead, and the value's to attention's result.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sapwood.core.ops import Node, Ops
from sapwood.core.ops.attention import AttentionSpec
from sapwood.core.ops.products import Linear
from sapwood.core.ops.rope import Rope
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.gguf_layout import Settings
from sapwood.models.layers.attention import read_fp8_scales
from sapwood.models.layers.linear import interleaved_rows, project, rows_of, split
from sapwood.models.layers.norm import RmsNorm, read_rms_norm
from sapwood.models.layers.rope import PositionScale, rope_order, yarn_score_scale
from sapwood.models.scope import Scope
from sapwood.weights.converted import transposed_heads

NORM_EPS = 1e-6  # transformers gives the inner norms this, whatever `rms_norm_eps` is.
GGUF_NAMES = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
GGUF_KEYS = {"q_lora_rank": "attention.q_lora_rank", "kv_lora_rank": "attention.kv_lora_rank"}


class LatentInputs(NamedTuple):
    """What attention reads. A score is q_latent . latent + q_rope . k_rope."""

    q_source: Node  # The input of the queries' last projection.
    q_latent: Node
    q_rope: Node
    latent: Node
    k_rope: Node  # One head, as is the latent.


@dataclass(frozen=True)
class LatentAttention:
    """MLA as a `Mixer`. Without `q_down`, the queries come straight from the layer's input."""

    q_down: tuple[Linear, RmsNorm] | None
    q_up: tuple[Linear, Linear]  # The part that meets the latent, and the part that RoPE turns.
    kv_down: tuple[Linear, Linear]  # Likewise.
    latent_norm: RmsNorm
    k_up: Weight  # [head * latent, key]: each head's projection, transposed.
    v_up: Weight  # [head * value, latent]
    out: Linear
    num_heads: int
    scale: float
    rope: Rope | None
    position_scale: PositionScale | None = None
    fp8_scales: tuple[float, float] = (1.0, 1.0)

    def mix(self, ops: Ops, x: Node) -> Node:
        """The input of the output projection."""
        inputs = self.project(ops, x)
        dim, value_dim = inputs.k_rope.width, inputs.latent.width
        spec = AttentionSpec(dim, self.scale, value_dim=value_dim, fp8_scales=self.fp8_scales)
        mixed = ops.attention(inputs.q_rope, inputs.k_rope, inputs.latent, spec, inputs.q_latent)
        return ops.head_linear(mixed, self.v_up, self.num_heads)

    def project(self, ops: Ops, x: Node) -> LatentInputs:
        if self.q_down:
            source, latent, k_rope = project(ops, x, self.q_down[0], *self.kv_down)
            source = self.q_down[1](ops, source)
            q, q_rope = project(ops, source, *self.q_up)
        else:
            source, (q, q_rope, latent, k_rope) = x, project(ops, x, *self.q_up, *self.kv_down)
        latent = self.latent_norm(ops, latent)
        if self.position_scale:
            q, q_rope = self.position_scale(ops, q), self.position_scale(ops, q_rope)
        if self.rope:
            q_rope, k_rope = ops.rope(q_rope, self.rope), ops.rope(k_rope, self.rope)
        q_latent = ops.head_linear(q, self.k_up, self.num_heads)
        return LatentInputs(source, q_latent, q_rope, latent, k_rope)


def read_latent_attention(scope: Scope, rope: Rope | None) -> LatentAttention:
    """`rope` is for heads of `qk_rope_head_dim`."""
    config, width = scope.config, scope.width
    num_heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
    key_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    value_dim, biased = config.size("v_head_dim"), bool(config.get("attention_bias"))
    q_width, q_down = num_heads * (key_dim + rope_dim), None
    if q_rank := config.size("q_lora_rank", 0, least=0):
        q_norm = read_rms_norm(scope / "q_a_layernorm", q_rank, NORM_EPS)
        q_down = scope.linear("q_a_proj", q_rank, width, biased), q_norm
    both = scope.linear("q_b_proj" if q_rank else "q_proj", q_width, q_rank or width)
    q, q_rope = (rows_of(both, x) for x in interleaved_rows(num_heads, key_dim, rope_dim))
    both = scope.linear("kv_a_proj_with_mqa", rank + rope_dim, width, biased)
    latent, k_rope = split(both, rank, rope_dim)
    # transformers takes a null for false.
    if config.get("rope_interleave", "rope_interleave" not in config.values) and rope:
        q_rope, k_rope = (
            rows_of(x, rope_order(rope, True, x.weight.shape[0])) for x in (q_rope, k_rope)
        )
    return LatentAttention(
        q_down,
        (q, q_rope),
        (latent, k_rope),
        read_rms_norm(scope / "kv_a_layernorm", rank, NORM_EPS),
        *_read_up_projections(scope, num_heads, rank, key_dim, value_dim),
        scope.linear("o_proj", width, num_heads * value_dim, biased),
        num_heads,
        (key_dim + rope_dim) ** -0.5 * (yarn_score_scale(config) if rope else 1),
        rope,
        fp8_scales=read_fp8_scales(scope),
    )


def _read_up_projections(
    scope: Scope, num_heads: int, rank: int, key_dim: int, value_dim: int
) -> tuple[Weight, Weight]:
    """llama.cpp's converter cuts `kv_b_proj` in two. ik_llama.cpp's files keep the whole too."""
    if scope.has("k_b_proj.weight"):
        scope.checkpoint.used.add(f"{scope.prefix}kv_b_proj.weight")
        keys = scope.take("k_b_proj.weight", num_heads, rank, key_dim)
        return keys, scope.take("v_b_proj.weight", num_heads, value_dim, rank)
    both = scope.take("kv_b_proj.weight", num_heads * (key_dim + value_dim), rank)
    keys, values = map(both.reordered, interleaved_rows(num_heads, key_dim, value_dim))
    return transposed_heads(keys, num_heads), values


def complete_latent_config(config: Settings, unread: Settings) -> None:
    """A GGUF file's usual keys describe the latent, and those that end in `_mla` describe a head.

    Files from before llama.cpp cached the latent have only the usual keys, for a head.
    """
    cached_dim = config["head_dim"]
    rope_dim = round(cached_dim * config.pop("partial_rotary_factor"))
    names = "key_length_mla", "value_length_mla", "value_length"
    sizes = Config({x: unread.pop(f"attention.{x}", None) for x in names})
    config["qk_rope_head_dim"] = rope_dim
    config["qk_nope_head_dim"] = sizes.size("key_length_mla", cached_dim) - rope_dim
    config["v_head_dim"] = sizes.size("value_length_mla", sizes.size("value_length", cached_dim))
    config.setdefault("q_lora_rank", None)
