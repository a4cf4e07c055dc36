"""Architectures that differ from Llama in a detail."""

from dataclasses import replace

from sapwood.models.llama import Layer, Llama
from sapwood.weights.checkpoint import Checkpoint


class Mistral(Llama):
    defaults = {"num_key_value_heads": 8, "sliding_window": 4096}

    def window(self, index: int) -> int | None:
        return self.listed_window(index, slides=True)


class Qwen2(Llama):
    has_qkv_bias = True
    defaults = {"sliding_window": 4096}

    def window(self, index: int) -> int | None:
        first = self.config.size("max_window_layers", 28, least=0)
        size = self.listed_window(index, index >= first)
        return size if self.config.get("use_sliding_window") else None


class Qwen3(Qwen2):
    has_qkv_bias = False
    has_qk_norms = True
    defaults = {**Qwen2.defaults, "head_dim": 128}


class Granite(Llama):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.embedding_scale = self.config.number("embedding_multiplier", 1)
        self.branch_scale = self.config.number("residual_multiplier", 1)
        self.score_scale = self.config.number("attention_multiplier", 1)
        self.logit_scale = 1 / self.config.number("logits_scaling", 1)


class SmolLM3(Llama):
    """Some layers have no RoPE."""

    defaults = {"tie_word_embeddings": True, "rope_theta": 2e6}

    def read_layer(self, index: int) -> Layer:
        turns = (index + 1) % self.config.size("no_rope_layer_interval", 4) != 0
        if isinstance(listed := self.config.get("no_rope_layers"), list) and index < len(listed):
            turns = bool(listed[index])  # Despite the name, 1 means that it has RoPE.
        slides = not turns and bool(self.config.get("use_sliding_window"))
        rope, window = self.rope if turns else None, self.listed_window(index, slides)
        return replace(super().read_layer(index), rope=rope, window=window)
