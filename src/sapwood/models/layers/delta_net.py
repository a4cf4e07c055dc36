"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of a KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sapwood.core.ops import Node, Ops
from sapwood.core.ops.products import Activation, Linear
from sapwood.core.ops.recurrent import DeltaRuleSpec
from sapwood.core.weight import Indices
from sapwood.models.config import Config
from sapwood.models.layers.linear import project
from sapwood.models.layers.mlp import read_activation
from sapwood.models.layers.norm import RmsNorm, read_rms_norm
from sapwood.models.layers.recurrent import CausalConv, read_decay_rate
from sapwood.models.scope import Scope


class DeltaNetSizes(NamedTuple):
    num_key_heads: int
    key_dim: int
    num_value_heads: int  # A multiple of the number of key heads.
    value_dim: int

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width


class DeltaNetProjections(NamedTuple):
    qkv: Linear  # All the heads of Q, then of K, then of V.
    z: Linear  # The gate of the output.
    b: Linear  # For each value head, how strongly a token writes to the state.
    a: Linear  # For each value head, how fast the state decays.
    out: Linear


@dataclass(frozen=True)
class GatedDeltaNet:
    """A `Mixer`: a short convolution, the gated delta rule, and a gated norm of each head."""

    projections: DeltaNetProjections
    conv: CausalConv
    spec: DeltaRuleSpec
    norm: RmsNorm
    gate_activation: Activation = "silu"

    @property
    def out(self) -> Linear:
        return self.projections.out

    def mix(self, ops: Ops, x: Node) -> Node:
        """The input of the output projection."""
        qkv, z, b, a = project(ops, x, *self.projections[:4])
        key_width = (qkv.width - z.width) // 2
        q, k, v = ops.split(self.conv(ops, qkv), key_width, key_width, z.width)
        mixed = ops.gated_delta_rule(q, k, v, a, b, self.spec)
        return ops.multiply(self.norm(ops, mixed), ops.activation(z, self.gate_activation))


def is_linear_attention(config: Config, index: int) -> bool:
    if kind := config.layer_type(index, ("linear_attention", "full_attention")):
        return kind == "linear_attention"
    return (index + 1) % config.size("full_attention_interval", 4) != 0


def read_delta_net_sizes(config: Config) -> DeltaNetSizes:
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    sizes = DeltaNetSizes(*(config.size(f"linear_{key}") for key in keys))
    if sizes.num_value_heads % sizes.num_key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of {sizes.num_value_heads}")
    return sizes


def read_delta_net(
    scope: Scope, projections: DeltaNetProjections, head_order: Indices | None = None
) -> GatedDeltaNet:
    """`head_order` is transformers' index of each stored value head, if a file reorders them."""
    config = scope.config
    num_key_heads, key_dim, num_heads, value_dim = sizes = read_delta_net_sizes(config)
    head_order = np.arange(num_heads) if head_order is None else head_order
    key_heads = tuple((head_order // (num_heads // num_key_heads)).tolist())
    conv = scope.take("conv1d.weight", sizes.qkv_width, config.size("linear_conv_kernel_dim"))
    decay_rate, dt_bias = read_decay_rate(scope, num_heads), scope.take("dt_bias", num_heads)
    return GatedDeltaNet(
        projections,
        CausalConv(conv, None, read_activation(config)),
        DeltaRuleSpec(key_dim, value_dim, key_heads, decay_rate, dt_bias),
        read_rms_norm(scope / "norm", value_dim),
    )
