"""Llama, and the many models that are published under its name."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout, Settings
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope


def _complete_config(config: Settings, unread: Settings) -> None:
    """llama.cpp's converter writes Mistral and Mixtral as `llama` too."""
    config["model_type"] = "mistral" if config.get("sliding_window") else "llama"
    if config.get("num_experts"):
        config["model_type"] = "mixtral"


class Llama(CausalLM):
    model_types = ["llama"]
    gguf = GgufLayout("llama", complete_config=_complete_config, permutes_qk=True)

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        attention = read_attention(scope / "self_attn", self.rope)
        return read_decoder_layer(scope, attention, read_gated_mlp(scope / "mlp"))
