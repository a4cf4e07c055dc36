"""BERT and RoBERTa, as embedders or as cross-encoders."""

from typing import NamedTuple

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.ops import AttentionSpec, Linear, Mlp, Ops, Tensor
from sapwood.core.weight import Weight
from sapwood.models.base import Architecture, feed_forward, project
from sapwood.weights.checkpoint import Checkpoint


class Layer(NamedTuple):
    qkv: list[Linear]
    out: Linear
    attention_norm: tuple[Weight, Weight]
    mlp: Mlp
    mlp_norm: tuple[Weight, Weight]


class Bert(Architecture):
    """Each token is given its type's row of `token_types`. The result is its state or score."""

    is_encoder = True
    defaults = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    classifier_names = ("pooler.dense", "classifier")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.renamed(_plain_name))
        config, take = self.config, self.checkpoint.take
        if config.get("is_gguf"):
            raise LoadError("an encoder must come as safetensors, not as GGUF")
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise config.invalid("position_embedding_type", "absolute")
        self.is_causal = bool(config.get("is_causal", True) and config.get("is_decoder"))
        self.vocab_size, self.width = config.size("vocab_size"), config.size("hidden_size")
        self.eps = config.number("layer_norm_eps")
        self.head_dim, extra = divmod(self.width, config.size("num_attention_heads"))
        if extra:
            raise config.invalid("num_attention_heads", f"a divisor of {self.width}")

        def table(name: str, key: str) -> Weight:
            return take(f"embeddings.{name}_embeddings.weight", config.size(key), self.width)

        self.embedding = table("word", "vocab_size")
        self.token_types = table("token_type", "type_vocab_size").matrix()
        positions = table("position", "max_position_embeddings")
        self.positions = positions.reordered(np.arange(self.first_position(), positions.shape[0]))
        self.context_length = self.positions.shape[0]
        self.first_norm = self.read_layer_norm("embeddings.LayerNorm", self.width)
        self.layers = [self.read_layer(i) for i in range(config.size("num_hidden_layers"))]
        self.classifier: list[Linear] = []
        if "ForSequenceClassification" in str(config.get("architectures")):
            sizes = zip(self.classifier_names, (self.width, 1), strict=True)
            self.classifier = [self.read_linear(x, n, self.width, True) for x, n in sizes]

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.add(ops.embed(self.embedding), ops.input_embeddings(self.width))
        x = ops.add(x, ops.embed(self.positions, by_position=True))
        x = ops.layer_norm(x, *self.first_norm, self.eps)
        for layer in self.layers:
            q, k, v = project(ops, x, *layer.qkv)
            dim = self.head_dim
            mixed = ops.attention(q, k, v, AttentionSpec(dim, dim**-0.5))
            x = ops.add(x, *project(ops, mixed, layer.out))
            x = ops.layer_norm(x, *layer.attention_norm, self.eps)
            x = ops.layer_norm(
                ops.add(x, feed_forward(ops, x, layer.mlp)), *layer.mlp_norm, self.eps
            )
        if self.classifier:  # A cap of 1 is tanh.
            [x] = project(ops, x, self.classifier[0])
            [x] = project(ops, ops.soft_cap(x, 1), self.classifier[1])
        return ops.output_rows(x)

    def first_position(self) -> int:
        return 0

    def read_layer(self, index: int) -> Layer:
        def linear(part: str, rows: int, columns: int) -> Linear:
            return self.read_linear(f"{name}.{part}", rows, columns, True)

        name, width = f"encoder.layer.{index}", self.width
        hidden = self.config.size("intermediate_size")
        widen, narrow = (
            linear("intermediate.dense", hidden, width),
            linear("output.dense", width, hidden),
        )
        return Layer(
            qkv=[linear(f"attention.self.{x}", width, width) for x in ("query", "key", "value")],
            out=linear("attention.output.dense", width, width),
            attention_norm=self.read_layer_norm(f"{name}.attention.output.LayerNorm", width),
            mlp=Mlp(widen, None, narrow, self.read_activation("hidden_act")),
            mlp_norm=self.read_layer_norm(f"{name}.output.LayerNorm", width),
        )


class Roberta(Bert):
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def first_position(self) -> int:
        return self.config.size("pad_token_id", 1, least=0) + 1


def _plain_name(name: str) -> str:
    name = name.removeprefix("bert.").removeprefix("roberta.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
