"""Mixtral: Mistral with a mixture of experts in every layer."""

from sapwood.models.causal_lm import CausalLM
from sapwood.models.families.llama import Llama
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import GATED_NAMES
from sapwood.models.layers.moe import read_moe
from sapwood.models.scope import Scope


class Mixtral(CausalLM):
    model_types = ["mixtral"]
    gguf = Llama.gguf
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        window = self.uniform_window(index, slides=True)
        attention = read_attention(scope / "self_attn", self.rope, window=window)
        mlp, names = scope / "mlp", GATED_NAMES
        if scope.has("block_sparse_moe.gate.weight"):  # The published checkpoints' names.
            mlp, names = scope / "block_sparse_moe", ("w1", "w3", "w2")
        moe = read_moe(mlp, "intermediate_size", renormalizes=True, names=names)
        return read_decoder_layer(scope, attention, moe)
