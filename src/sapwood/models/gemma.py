"""Gemma 2, and the text of Gemma 3."""

from dataclasses import replace

from sapwood.core.ops import Rope
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.llama import Layer, Llama
from sapwood.models.rope import read_rope
from sapwood.weights.checkpoint import Checkpoint


class Gemma2(Llama):
    overflows_float16 = True
    activation_key = "hidden_activation"
    defaults = {
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True},
        **{"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2},
        **{"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        self.embedding_scale = self.width**0.5
        self.score_scale = config.number("query_pre_attn_scalar") ** -0.5
        self.score_cap, self.logit_cap = (
            config.number(key) if config.get(key) else None
            for key in ("attn_logit_softcapping", "final_logit_softcapping")
        )

    def window(self, index: int) -> int | None:
        return self.listed_window(
            index, (index + 1) % self.config.size("sliding_window_pattern") > 0
        )

    def read_norm(self, name: str, size: int) -> Weight:
        weight = super().read_norm(name, size)
        return weight if self.config.get("is_gguf") else Weight.of(name, 1 + weight.floats())

    def read_layer(self, index: int) -> Layer:
        layer, name = super().read_layer(index), f"model.layers.{index}"
        return replace(
            layer,
            after_attention=layer.mlp_norm,  # Llama has a norm of this name in the other place.
            mlp_norm=self.read_norm(f"{name}.pre_feedforward_layernorm", self.width),
            after_mlp=self.read_norm(f"{name}.post_feedforward_layernorm", self.width),
        )


class Gemma3(Gemma2):
    """Layers with a window have a RoPE of their own."""

    has_qk_norms = True
    defaults = {
        **Gemma2.defaults,
        **{"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6},
        **{"attn_logit_softcapping": None, "final_logit_softcapping": None},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    }

    def read_rope(self) -> tuple[Rope, int]:
        values, by_kind = self.config.values, Config(self.config.section("rope_parameters"))
        if by_kind.values.keys() - {"sliding_attention", "full_attention"}:
            raise self.config.invalid("rope_parameters", "a section for each type of layer")
        local = {"rope_theta": values["rope_local_base_freq"], "rope_scaling": None}
        self.local_rope, full = (
            read_rope(
                Config({**values, **own, "rope_parameters": by_kind.get(kind)}), self.head_dim
            )[0]
            for kind, own in (("sliding_attention", local), ("full_attention", {}))
        )
        return full, self.config.size("max_position_embeddings")

    def window_radius(self, size: int) -> int:
        is_whole_width = self.config.get("use_bidirectional_attention") or self.config.get(
            "is_gguf"
        )
        return size // 2 if is_whole_width else size

    def read_layer(self, index: int) -> Layer:
        layer = super().read_layer(index)
        return replace(layer, rope=self.local_rope) if layer.window else layer
