"""Phi-3 and Phi-4, which stack their projections, and may have RoPE on part of each head."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout, no_parts
from sapwood.models.layers.attention import read_attention, read_head_sizes
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.linear import split
from sapwood.models.layers.mlp import read_stacked_mlp
from sapwood.models.scope import Scope


class Phi3(CausalLM):
    model_types = ["phi3"]
    gguf = GgufLayout("phi3", tensor_names={"ffn_up": "mlp.gate_up_proj"}, fused_parts=no_parts)
    allows_partial_rope = True
    defaults = {"rms_norm_eps": 1e-5}

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        _, q_width, kv_width = read_head_sizes(self.config)
        stacked = scope.linear("self_attn.qkv_proj", q_width + 2 * kv_width, self.width)
        qkv = split(stacked, q_width, kv_width, kv_width)
        window = self.uniform_window(index, slides=True)
        attention = read_attention(scope / "self_attn", self.rope, qkv=qkv, window=window)
        mlp = read_stacked_mlp(scope / "mlp", "gate_up_proj", "down_proj")
        return read_decoder_layer(scope, attention, mlp)
