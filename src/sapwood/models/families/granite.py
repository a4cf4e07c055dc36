"""Granite: Llama with multipliers on its embeddings, scores, branches and logits."""

from dataclasses import replace

from sapwood.core.errors import LoadError
from sapwood.models.causal_lm import CausalLM
from sapwood.models.gguf_layout import GgufLayout, Settings
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, read_decoder_layer
from sapwood.models.layers.mlp import read_gated_mlp
from sapwood.models.scope import Scope
from sapwood.weights.checkpoint import Checkpoint


def _complete_config(config: Settings, unread: Settings) -> None:
    if not config["attention_multiplier"]:
        config["attention_multiplier"] = (1 / config["head_dim"]) ** 0.5
    if unread.get("rope.scaling.finetuned") is False:  # In Granite's files it switches RoPE off.
        raise LoadError("granite.rope.scaling.finetuned is False, which is not supported")


class Granite(CausalLM):
    model_types = ["granite"]
    gguf = GgufLayout("granite", complete_config=_complete_config, permutes_qk=True)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.embedding_scale = self.config.number("embedding_multiplier", 1)
        self.logit_scale = 1 / self.config.number("logits_scaling", 1)

    def read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        scale = self.config.number("attention_multiplier", 1)
        attention = read_attention(scope / "self_attn", self.rope, scale=scale)
        layer = read_decoder_layer(scope, attention, read_gated_mlp(scope / "mlp"))
        return replace(layer, branch_scale=self.config.number("residual_multiplier", 1))
