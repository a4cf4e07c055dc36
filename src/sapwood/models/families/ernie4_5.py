"""ERNIE 4.5, dense: Llama with a RoPE that pairs neighbouring dimensions."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope


class Ernie45(CausalLM):
    model_types = ["ernie4_5"]
    gguf = GgufLayout("ernie4_5")
    defaults = {
        **{"num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True},
        **{"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131_072},
    }

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        attn, mlp = scope / "self_attn", read_gated_mlp(scope / "mlp", bias_key="use_bias")
        attention = read_attention(attn, self.rope, rope_interleaved=True, bias_key="use_bias")
        return read_decoder_layer(scope, attention, mlp)
