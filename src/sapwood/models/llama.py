"""Llama, and the architectures that differ from it in a detail."""

from dataclasses import dataclass

from sapwood.core.errors import LoadError
from sapwood.core.ops import Linear, Ops, Tensor
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.rope import read_rope
from sapwood.weights.checkpoint import Checkpoint


@dataclass
class Layer:
    attention_norm: Weight
    qkv: list[Linear]
    qk_norms: list[Weight]
    out: Linear
    window: int | None
    mlp_norm: Weight
    mlp: list[Linear]  # gate, up, down


class Llama:
    has_qkv_bias = False
    has_qk_norms = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = config = Config(checkpoint.config)
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise config.invalid("hidden_act", "silu")
        self.vocab_size = config.size("vocab_size")
        self.width = config.size("hidden_size")
        self.num_heads = config.size("num_attention_heads")
        self.num_kv_heads = config.size("num_key_value_heads", self.num_heads)
        if self.num_heads % self.num_kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of {self.num_heads}")
        self.head_dim = config.size("head_dim", self.width // self.num_heads)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.rope, self.context_length = read_rope(config, self.head_dim)

        self.embedding = checkpoint.take("model.embed_tokens.weight", self.vocab_size, self.width)
        self.layers = [self.read_layer(i) for i in range(config.size("num_hidden_layers"))]
        self.final_norm = checkpoint.take("model.norm.weight", self.width)
        if config.get("tie_word_embeddings", False):
            self.head = Linear(self.embedding)
        else:
            self.head = self.read_linear("lm_head", self.vocab_size, self.width)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self.embedding)
        for layer in self.layers:
            mixed = self.attend(ops, layer, ops.rms_norm(x, layer.attention_norm, self.eps))
            if layer is self.layers[-1]:  # The other rows have filled the cache, and are done.
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = ops.add(x, *ops.linear(mixed, layer.out))
            x = ops.add(x, ops.gated_mlp(ops.rms_norm(x, layer.mlp_norm, self.eps), *layer.mlp))
        return ops.linear(ops.rms_norm(x, self.final_norm, self.eps), self.head)[0]

    def attend(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Tensor:
        q, k, v = ops.linear(x, *layer.qkv)
        if layer.qk_norms:
            q = ops.rms_norm(q, layer.qk_norms[0], self.eps)
            k = ops.rms_norm(k, layer.qk_norms[1], self.eps)
        q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        return ops.attention(
            q, k, v, head_dim=self.head_dim, scale=self.head_dim**-0.5, window=layer.window
        )

    def window(self, index: int) -> int | None:
        return None

    def read_layer(self, index: int) -> Layer:
        def linear(name: str, rows: int, columns: int, biased: bool) -> Linear:
            return self.read_linear(f"model.layers.{index}.{name}_proj", rows, columns, biased)

        def norm(name: str, size: int) -> Weight:
            return self.checkpoint.take(f"model.layers.{index}.{name}.weight", size)

        width, hidden = self.width, self.config.size("intermediate_size")
        q_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        biased, mlp_biased = self.config.get("attention_bias"), self.config.get("mlp_bias")
        qk_norms = ("self_attn.q_norm", "self_attn.k_norm") if self.has_qk_norms else ()
        return Layer(
            attention_norm=norm("input_layernorm", width),
            qkv=[
                linear(f"self_attn.{name}", rows, width, biased or self.has_qkv_bias)
                for name, rows in (("q", q_width), ("k", kv_width), ("v", kv_width))
            ],
            qk_norms=[norm(name, self.head_dim) for name in qk_norms],
            out=linear("self_attn.o", width, q_width, biased and not self.has_qkv_bias),
            window=self.window(index),
            mlp_norm=norm("post_attention_layernorm", width),
            mlp=[
                linear("mlp.gate", hidden, width, mlp_biased),
                linear("mlp.up", hidden, width, mlp_biased),
                linear("mlp.down", width, hidden, mlp_biased),
            ],
        )

    def read_linear(self, name: str, rows: int, columns: int, biased: bool = False) -> Linear:
        weight = self.checkpoint.take(f"{name}.weight", rows, columns)
        if biased or self.checkpoint.has(f"{name}.bias"):
            return Linear(weight, self.checkpoint.take(f"{name}.bias", rows))
        return Linear(weight)


class Mistral(Llama):
    def window(self, index: int) -> int | None:
        return self.config.size("sliding_window") if self.config.get("sliding_window") else None


class Qwen2(Llama):
    has_qkv_bias = True

    def window(self, index: int) -> int | None:
        if not self.config.get("use_sliding_window") or not self.config.get("sliding_window"):
            return None
        if (kinds := self.config.get("layer_types")) is None:
            slides = index >= self.config.size("max_window_layers", 28, least=0)
        elif isinstance(kinds, list) and index < len(kinds):
            slides = kinds[index] == "sliding_attention"
        else:
            raise LoadError("layer_types in the model's config must list every layer")
        return self.config.size("sliding_window") if slides else None


class Qwen3(Qwen2):
    has_qkv_bias = False
    has_qk_norms = True
