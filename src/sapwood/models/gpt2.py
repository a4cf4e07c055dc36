"""GPT-2."""

from typing import NamedTuple

from sapwood.core.ops import AttentionSpec, Linear, LoraTarget, Mlp, Ops, Tensor
from sapwood.core.weight import Weight
from sapwood.models.base import Architecture, split
from sapwood.weights.checkpoint import Checkpoint

Norm = tuple[Weight, Weight]


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: list[Linear]
    scale: float
    out: Linear
    mlp_norm: Norm
    mlp: Mlp


class Gpt2(Architecture):
    defaults = {"activation_function": "gelu_new", "scale_attn_weights": True}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        self.prefix = "transformer." if checkpoint.has("transformer.wte.weight") else ""
        self.vocab_size, self.context_length = config.size("vocab_size"), config.size("n_positions")
        self.width, self.eps = config.size("n_embd"), config.number("layer_norm_epsilon", 1e-5)
        self.head_dim, extra = divmod(self.width, config.size("n_head"))
        if extra:
            raise config.invalid("n_head", f"a divisor of {self.width}")
        self.embedding = checkpoint.take(f"{self.prefix}wte.weight", self.vocab_size, self.width)
        self.positions = checkpoint.take(
            f"{self.prefix}wpe.weight", self.context_length, self.width
        )
        self.layers = [self.read_layer(i) for i in range(config.size("n_layer"))]
        self.final_norm, ties = self.read_norm("ln_f"), config.get("tie_word_embeddings", True)
        self.head = self.read_head(f"{self.prefix}wte.weight", self.embedding, ties=ties)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.add(ops.embed(self.embedding), ops.embed(self.positions, by_position=True))
        for layer in self.layers:
            q, k, v = ops.linear(ops.layer_norm(x, *layer.attention_norm, self.eps), *layer.qkv)
            mixed = ops.attention(q, k, v, AttentionSpec(self.head_dim, layer.scale))
            if layer is self.layers[-1]:
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = ops.add(x, *ops.linear(mixed, layer.out))
            x = ops.add(x, ops.mlp(ops.layer_norm(x, *layer.mlp_norm, self.eps), layer.mlp))
        return ops.linear(ops.layer_norm(x, *self.final_norm, self.eps), self.head)[0]

    def read_layer(self, index: int) -> Layer:
        def linear(part: str, rows: int, columns: int) -> Linear:
            name, take = f"{self.prefix}h.{index}.{part}", self.checkpoint.take
            weight = take(f"{name}.weight", rows, columns, is_transposed=not config.get("is_gguf"))
            return Linear(weight, take(f"{name}.bias", rows), LoraTarget(name, rows))

        config, width = self.config, self.width
        hidden = config.size("n_inner", 4 * width)
        scale = self.head_dim**-0.5 if config.get("scale_attn_weights") else 1
        widen, narrow = linear("mlp.c_fc", hidden, width), linear("mlp.c_proj", width, hidden)
        return Layer(
            attention_norm=self.read_norm(f"h.{index}.ln_1"),
            qkv=split(linear("attn.c_attn", 3 * width, width), width, width, width),
            scale=scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale,
            out=linear("attn.c_proj", width, width),
            mlp_norm=self.read_norm(f"h.{index}.ln_2"),
            mlp=Mlp(widen, None, narrow, self.read_activation("activation_function")),
        )

    def read_norm(self, name: str) -> Norm:
        return self.read_layer_norm(self.prefix + name, self.width)
