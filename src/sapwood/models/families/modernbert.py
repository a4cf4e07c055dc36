"""ModernBERT: an encoder with norms before its branches, RoPE, a gated MLP, and windows."""

from sapwood.core.ops import Node, Ops
from sapwood.core.ops.rope import Rope
from sapwood.models.base import Architecture
from sapwood.models.config import Config
from sapwood.models.gguf_layout import GgufLayout, Settings, no_parts
from sapwood.models.layers.attention import read_attention
from sapwood.models.layers.decoder import DecoderLayer, FeedForward
from sapwood.models.layers.linear import split
from sapwood.models.layers.mlp import DenseMlp, read_activation, read_stacked_mlp
from sapwood.models.layers.norm import LayerNorm, read_layer_norm
from sapwood.models.layers.rope import read_rope
from sapwood.models.pooled_head import Dense
from sapwood.models.scope import Scope
from sapwood.weights.checkpoint import Checkpoint

GGUF_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}
GGUF_KEYS = {
    "global_rope_theta": "rope.freq_base",
    "local_rope_theta": "rope.freq_base_swa",
    "local_attention": "attention.sliding_window",
    "global_attn_every_n_layers": "attention.sliding_window_pattern",
    "hidden_activation": "hidden_activation",
    "classifier_activation": "classifier.activation",
    "classifier_pooling": "classifier.pooling_type",
}


def _complete_config(config: Settings, unread: Settings) -> None:
    # The converter writes transformers' norm_eps as an RMS norm's.
    config["norm_eps"] = config.get("rms_norm_eps") or config.get("layer_norm_epsilon")
    pooling = config.get("classifier_pooling", 1)  # llama.cpp's default is not transformers'.
    config["classifier_pooling"] = {"1": "mean", "2": "cls"}.get(str(pooling), pooling)


class ModernBert(Architecture):
    model_types = ["modernbert"]
    gguf = GgufLayout(
        "modern-bert", GGUF_NAMES, GGUF_KEYS, _complete_config, no_parts, layer_prefix="layers"
    )
    is_encoder = can_embed = True
    is_causal, pooling = False, "cls"
    defaults = {
        **{"hidden_activation": "gelu", "classifier_activation": "gelu", "norm_eps": 1e-5},
        **{"local_attention": 128, "global_attn_every_n_layers": 3},
        **{"global_rope_theta": 160_000, "local_rope_theta": 10_000},
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, root = self.config, self.root
        config.get("position_embedding_type")  # Published configs say "absolute", to no effect.
        if config.get("is_causal"):
            raise config.invalid("is_causal", "false")
        self.vocab_size, self.width = config.size("vocab_size"), root.width
        self.context_length = config.size("max_position_embeddings")
        self.embedding = root.take("embeddings.tok_embeddings.weight", self.vocab_size, self.width)
        self.first_norm = self._read_norm(root / "embeddings.norm")
        num_layers = config.size("num_hidden_layers")
        self.layers = [self._read_layer(root / "layers" / i, i) for i in range(num_layers)]
        self.final_norm = self._read_norm(root / "final_norm")
        if config.get("is_classifier"):
            self.pooling = config.get("classifier_pooling", "cls")
            if self.pooling not in ("cls", "mean"):
                raise config.invalid("classifier_pooling", "cls or mean")
            self.pooled_layers = self._read_classifier()

    def forward(self, ops: Ops) -> Node:
        x = self.first_norm(ops, ops.embed(self.embedding))
        for layer in self.layers:
            x = layer(ops, x)
        return ops.output_rows(self.final_norm(ops, x))

    @staticmethod
    def rename(name: str) -> str:
        return f"lm_head.{name}" if name.startswith("decoder.") else name.removeprefix("model.")

    def _read_layer(self, scope: Scope, index: int) -> DecoderLayer:
        config, width, attn = self.config, self.width, scope / "attn"
        kind = config.layer_type(index, ("full_attention", "sliding_attention"))
        if kind is None:
            is_local = index % config.size("global_attn_every_n_layers")
            kind = "sliding_attention" if is_local else "full_attention"
        # local_attention counts the tokens on both sides.
        window = config.size("local_attention") // 2 + 1 if kind == "sliding_attention" else None
        biased = bool(config.get("attention_bias"))
        qkv = split(attn.linear("Wqkv", 3 * width, width, biased), width, width, width)
        rope = self._read_rope(kind)
        return DecoderLayer(
            mixer_norm=self._read_norm(scope / "attn_norm") if index else None,
            mixer=read_attention(
                attn, rope, qkv=qkv, window=window, out_name="Wo", out_biased=biased
            ),
            mlp_norm=self._read_norm(scope / "mlp_norm"),
            mlp=self._read_mlp(scope / "mlp"),
        )

    def _read_rope(self, kind: str) -> Rope:
        config = self.config
        theta = config.number("global_rope_theta")
        if kind == "sliding_attention":
            theta = config.number("local_rope_theta", theta)
        own = Config(config.section("rope_parameters")).section(kind)
        settings = Config({**config.values, "rope_theta": theta, "rope_parameters": own})
        return read_rope(settings, self.width // config.size("num_attention_heads"))[0]

    def _read_mlp(self, scope: Scope) -> DenseMlp:
        biased, key = bool(self.config.get("mlp_bias")), "hidden_activation"
        return read_stacked_mlp(scope, "Wi", "Wo", biased=biased, activation_key=key)

    def _read_norm(self, scope: Scope) -> LayerNorm:
        eps, biased = self.config.number("norm_eps"), bool(self.config.get("norm_bias"))
        return read_layer_norm(scope, eps=eps, biased=biased or scope.has("bias"))

    def _read_classifier(self) -> list[FeedForward]:
        config, root, width = self.config, self.root, self.width
        hidden = root.linear("head.dense", width, width, bool(config.get("classifier_bias")))
        return [
            Dense(hidden, read_activation(config, "classifier_activation")),
            self._read_norm(root / "head.norm"),
            Dense(root.linear("classifier", 1, width, True)),
        ]
