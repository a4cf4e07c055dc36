"""Softmax attention, with its projections, its norms, RoPE and an output gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from sapwood.core.errors import LoadError
from sapwood.core.ops import Node, Ops
from sapwood.core.ops.attention import AttentionSpec
from sapwood.core.ops.products import Activation, Linear
from sapwood.core.ops.rope import Rope
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.layers.decoder import scaled
from sapwood.models.layers.linear import interleaved_rows, project, rows_of
from sapwood.models.layers.norm import RmsNorm, read_rms_norm
from sapwood.models.layers.rope import PositionScale, num_paired, rope_order
from sapwood.models.scope import Scope
from sapwood.weights.converted import FLOAT_TYPES


class HeadSizes(NamedTuple):
    """The sizes of one attention layer's heads."""

    head_dim: int
    q_width: int  # Of all the query heads together.
    kv_width: int

    @property
    def num_heads(self) -> int:
        return self.q_width // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.kv_width // self.head_dim


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over the KV cache. It is a `Mixer`."""

    qkv: Sequence[Linear]  # With only two, the values are the keys before their norm and RoPE.
    out: Linear
    spec: AttentionSpec
    rope: Rope | None = None
    qk_norms: Sequence[RmsNorm] = ()
    # Attention's result is multiplied by gate_activation(gate(x)), by column or by head.
    gate: Linear | None = None
    gate_activation: Activation = "sigmoid"
    v_norm: RmsNorm | None = None
    value_scale: float = 1.0
    position_scale: PositionScale | None = None

    def mix(self, ops: Ops, x: Node) -> Node:
        """The input of the output projection."""
        products = project(ops, x, *self.qkv, *filter(None, [self.gate]))
        q, k, v = products[0], products[1], products[len(self.qkv) - 1]
        if self.qk_norms:
            q, k = self.qk_norms[0](ops, q), self.qk_norms[1](ops, k)
        if self.position_scale:  # It goes before RoPE, which a GPU fuses with storing the keys.
            q = self.position_scale(ops, q)
        if self.rope:
            q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        v = scaled(ops, self.v_norm(ops, v) if self.v_norm else v, self.value_scale)
        mixed = self.attend(ops, x, q, k, v)
        if not self.gate:
            return mixed
        return ops.multiply(mixed, ops.activation(products[-1], self.gate_activation))

    def attend(self, ops: Ops, x: Node, q: Node, k: Node, v: Node) -> Node:
        """Takes the layer's input too, for a subclass that selects keys by it."""
        return ops.attention(q, k, v, self.spec)


def read_head_sizes(
    config: Config, *, num_heads: int | None = None, num_kv_heads: int | None = None
) -> HeadSizes:
    """The config's sizes, except those that a layer gives for itself."""
    num_heads = num_heads or config.size("num_attention_heads")
    num_kv_heads = num_kv_heads or config.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of {num_heads}")
    head_dim = config.size("head_dim", config.size("hidden_size") // num_heads)
    return HeadSizes(head_dim, num_heads * head_dim, num_kv_heads * head_dim)


def read_qkv(
    scope: Scope,
    *,
    biased: bool,
    input_width: int | None = None,
    sizes: HeadSizes | None = None,
    value_dim: int | None = None,
) -> list[Linear]:
    sizes = sizes or read_head_sizes(scope.config)
    v_width = sizes.num_kv_heads * (value_dim or sizes.head_dim)
    rows = {"q_proj": sizes.q_width, "k_proj": sizes.kv_width, "v_proj": v_width}
    return [scope.linear(name, n, input_width or scope.width, biased) for name, n in rows.items()]


def read_qk_norms(
    scope: Scope,
    read_norm: Callable[[Scope, int], RmsNorm] = read_rms_norm,
    sizes: HeadSizes | None = None,
) -> list[RmsNorm]:
    """`q_norm` and `k_norm`, each of which normalises one head at a time."""
    head_dim = (sizes or read_head_sizes(scope.config)).head_dim
    return [read_norm(scope / name, head_dim) for name in ("q_norm", "k_norm")]


def read_full_qk_norms(scope: Scope) -> list[RmsNorm]:
    """`q_norm` and `k_norm`, each of which normalises all the heads together."""
    _, q_width, kv_width = read_head_sizes(scope.config)
    return [read_rms_norm(scope / "q_norm", q_width), read_rms_norm(scope / "k_norm", kv_width)]


def read_fp8_scales(scope: Scope) -> tuple[float, float]:
    """A checkpoint's calibration for an FP8 cache, under the names of llm-compressor and ModelOpt.

    Of scales for each head, the greatest serves all. One that is missing is 1, as in vLLM.
    """

    def read(x: str) -> float:
        for name in (f"{x}_scale", f"{x}_proj.{x}_scale", f"attn.{x}_scale", "kv_scale"):
            stored = (scope.checkpoint.weights or {}).get(scope.prefix + name)
            if stored and stored.dtype in FLOAT_TYPES and stored.data.size:
                return float(stored.floats().max())
        return 1.0

    return read("k"), read("v")


def read_attention(
    scope: Scope,
    rope: Rope | None,
    *,
    sizes: HeadSizes | None = None,
    qkv: Sequence[Linear] = (),
    qk_norms: Sequence[RmsNorm] = (),
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Weight | None = None,
    rope_interleaved: bool = False,
    bias_key: str = "attention_bias",
    out_biased: bool = False,
    out_name: str = "o_proj",
) -> Attention:
    """Reads `o_proj`, and `q_proj`, `k_proj` and `v_proj` unless `qkv` gives them."""
    sizes = sizes or read_head_sizes(scope.config)
    biased = not qkv and bool(scope.config.get(bias_key))
    qkv = qkv or read_qkv(scope, biased=biased, sizes=sizes)
    head_dim, value_dim = sizes.head_dim, qkv[-1].weight.shape[0] // sizes.num_kv_heads
    if rope and (rope_interleaved or num_paired(rope) < head_dim):
        if len(qkv) == 2:
            raise LoadError("keys that are also values need a RoPE that pairs a head's halves")
        order = partial(rope_order, rope, rope_interleaved)
        qkv = [*(rows_of(x, order(x.weight.shape[0])) for x in qkv[:2]), qkv[2]]
        qk_norms = [x.reordered(order(x.weight.shape[0])) for x in qk_norms]
    spec = AttentionSpec(head_dim, scale or head_dim**-0.5, window, soft_cap, sinks=sinks)
    spec = replace(spec, fp8_scales=read_fp8_scales(scope))
    if value_dim != head_dim:
        spec = replace(spec, value_dim=value_dim)
    out = scope.linear(out_name, scope.width, sizes.num_heads * value_dim, biased or out_biased)
    return Attention(qkv, out, spec, rope, qk_norms)


def read_gated_attention(scope: Scope, rope: Rope, qk_norms: Sequence[RmsNorm]) -> Attention:
    """Attention whose `q_proj` holds each head's query followed by its output gate."""
    config = scope.config
    head_dim, q_width, kv_width = read_head_sizes(config)
    if not config.get("attn_output_gate", True):
        raise config.invalid("attn_output_gate", "true")
    biased = bool(config.get("attention_bias"))
    both = scope.linear("q_proj", 2 * q_width, scope.width, biased)
    q, gate = (rows_of(both, x) for x in interleaved_rows(q_width // head_dim, head_dim, head_dim))
    k, v = (scope.linear(name, kv_width, scope.width, biased) for name in ("k_proj", "v_proj"))
    attention = read_attention(scope, rope, qkv=(q, k, v), qk_norms=qk_norms, out_biased=biased)
    return replace(attention, gate=gate)
