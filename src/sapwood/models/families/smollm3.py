"""SmolLM3: Llama without RoPE in some layers."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope


class SmolLM3(CausalLM):
    model_types = ["smollm3"]
    gguf = GgufLayout("smollm3", permutes_qk=True)
    defaults = {"tie_word_embeddings": True, "rope_theta": 2e6}

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        has_rope = (index + 1) % self.config.size("no_rope_layer_interval", 4) != 0
        if isinstance(listed := self.config.get("no_rope_layers"), list) and index < len(listed):
            has_rope = bool(listed[index])  # Despite the key's name, 1 means that a layer has RoPE.
        window = self.window(index, not has_rope and bool(self.config.get("use_sliding_window")))
        rope = self.rope if has_rope else None
        attention = read_attention(scope / "self_attn", rope, window=window)
        return read_decoder_layer(scope, attention, read_gated_mlp(scope / "mlp"))
