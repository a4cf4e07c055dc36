"""Qwen2 and MiMo: Llama with biases on Q, K and V."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.layers.attention import read_attention, read_qkv
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope


def read_window(model: CausalLM, index: int) -> int | None:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    size = model.window(index, index >= model.config.size("max_window_layers", 28, least=0))
    return size if model.config.get("use_sliding_window") else None


class Qwen2(CausalLM):
    model_types = ["qwen2", "mimo"]
    gguf = GgufLayout("qwen2")
    defaults = {"sliding_window": 4096}

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        attn = scope / "self_attn"
        qkv = read_qkv(attn, biased=True)
        attention = read_attention(attn, self.rope, qkv=qkv, window=read_window(self, index))
        return read_decoder_layer(scope, attention, read_gated_mlp(scope / "mlp"))
