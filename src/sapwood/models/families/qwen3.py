"""Qwen3: Llama with a norm on each head of Q and K."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.families.qwen2 import read_window
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.layers.attention import read_attention, read_qk_norms
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope


class Qwen3(CausalLM):
    model_types = ["qwen3"]
    gguf = GgufLayout("qwen3")
    defaults = {"sliding_window": 4096, "head_dim": 128}

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        attn, window = scope / "self_attn", read_window(self, index)
        attention = read_attention(attn, self.rope, qk_norms=read_qk_norms(attn), window=window)
        return read_decoder_layer(scope, attention, read_gated_mlp(scope / "mlp"))
