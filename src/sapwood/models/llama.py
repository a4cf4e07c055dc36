"""Llama, whose methods are the places where its many relatives differ."""

from dataclasses import dataclass
from typing import NamedTuple

from sapwood.core.errors import LoadError
from sapwood.core.ops import AttentionSpec, Linear, Mlp, Ops, Rope, RouterSpec, Tensor
from sapwood.core.weight import Weight
from sapwood.models.base import Architecture, feed_forward, project
from sapwood.models.config import Config
from sapwood.models.rope import read_rope
from sapwood.weights.checkpoint import Checkpoint


class Mixture(NamedTuple):
    router: Linear
    experts: list[Mlp]
    top_k: int
    renormalizes: bool


class HiddenStateSource(NamedTuple):
    """What a model exposes of each token, for a drafting head: its last state, or some layers'."""

    is_normed: bool = False
    layers: tuple[int, ...] = ()  # Their inputs go side by side through `merge`.
    merge: Linear | None = None


@dataclass
class Layer:
    attention_norm: Weight
    qkv: list[Linear]
    qk_norms: list[Weight]
    rope: Rope | None
    window: int | None
    out: Linear
    mlp_norm: Weight
    mlp: Mlp | Mixture
    after_attention: Weight | None = None  # Norms of the two branches' results.
    after_mlp: Weight | None = None


class Llama(Architecture):
    has_qkv_bias = False
    has_qk_norms = False
    activation_key = "hidden_act"
    embedding_scale = branch_scale = logit_scale = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    hidden_state_source: HiddenStateSource | None = None
    takes_images = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        self.activation = self.read_activation(self.activation_key)
        self.vocab_size = config.size("vocab_size")
        self.width = config.size("hidden_size")
        self.num_heads = config.size("num_attention_heads")
        self.num_kv_heads = config.size("num_key_value_heads", self.num_heads)
        if self.num_heads % self.num_kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of {self.num_heads}")
        self.head_dim = config.size("head_dim", self.width // self.num_heads)
        self.score_scale: float = self.head_dim**-0.5
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.rope, self.context_length = self.read_rope()
        self.is_encoder = bool(config.get("is_embedder"))
        if self.is_encoder:  # A generator leaves these keys unread, and so is refused for them.
            self.is_causal = not is_bidirectional(config)
        self.read_weights()

    def read_weights(self) -> None:
        checkpoint, config = self.checkpoint, self.config
        name, ties = "model.embed_tokens.weight", config.get("tie_word_embeddings", False)
        if ties and checkpoint.has("lm_head.weight") and not checkpoint.has(name):
            name = "lm_head.weight"  # Either one of a tied pair may be the one that was saved.
        self.embedding = checkpoint.take(name, self.vocab_size, self.width)
        self.layers = [self.read_layer(i) for i in range(config.size("num_hidden_layers"))]
        self.final_norm = self.read_norm("model.norm", self.width)
        if not self.is_encoder:
            self.head = self.read_head(name, self.embedding, ties=ties)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """An embedder's result is its last state."""
        x, hidden_state_source, inputs = (
            _scaled(ops, ops.embed(self.embedding), self.embedding_scale),
            self.hidden_state_source,
            [],
        )
        x = ops.input_embeddings(self.width, x) if self.takes_images else x
        exposes_last = hidden_state_source is not None and (
            hidden_state_source.merge is None or len(self.layers) in hidden_state_source.layers
        )
        for layer in self.layers:
            inputs.append(x)
            mixed = self.self_attention(ops, layer, ops.rms_norm(x, layer.attention_norm, self.eps))
            if layer is self.layers[-1] and not exposes_last:
                # The other rows have filled the cache, and are done.
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = self.finish_layer(ops, layer, x, mixed)
        inputs.append(x)
        normed = ops.rms_norm(x, self.final_norm, self.eps)
        if hidden_state_source and hidden_state_source.merge:
            ops.hidden_states(
                *project(
                    ops,
                    ops.concatenate(*(inputs[i] for i in hidden_state_source.layers)),
                    hidden_state_source.merge,
                )
            )
        elif hidden_state_source:
            ops.hidden_states(normed if hidden_state_source.is_normed else x)
        normed = ops.output_rows(normed) if exposes_last else normed
        return normed if self.is_encoder else self.predict(ops, normed)

    def finish_layer(self, ops: Ops[Tensor], layer: Layer, x: Tensor, mixed: Tensor) -> Tensor:
        """All that follows attention."""

        def joined(x: Tensor, branch: Tensor, norm: Weight | None) -> Tensor:
            branch = ops.rms_norm(branch, norm, self.eps) if norm else branch
            return ops.add(x, _scaled(ops, branch, self.branch_scale))

        x = joined(x, project(ops, mixed, layer.out)[0], layer.after_attention)
        thought = self.feed_forward(ops, layer, ops.rms_norm(x, layer.mlp_norm, self.eps))
        return joined(x, thought, layer.after_mlp)

    def predict(self, ops: Ops[Tensor], normed: Tensor) -> Tensor:
        logits = _scaled(ops, project(ops, normed, self.head)[0], self.logit_scale)
        return ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def self_attention(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Tensor:
        q, k, v = project(ops, x, *layer.qkv)
        if layer.qk_norms:
            q = ops.rms_norm(q, layer.qk_norms[0], self.eps)
            k = ops.rms_norm(k, layer.qk_norms[1], self.eps)
        if layer.rope:
            q, k = ops.rope(q, layer.rope), ops.rope(k, layer.rope)
        spec = AttentionSpec(self.head_dim, self.score_scale, layer.window, self.score_cap)
        return ops.attention(q, k, v, spec)

    def feed_forward(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Tensor:
        if isinstance(mixture := layer.mlp, Mlp):
            return feed_forward(ops, x, mixture)
        [logits] = project(ops, x, mixture.router)
        routing = ops.route(logits, RouterSpec(mixture.top_k, mixture.renormalizes))
        return ops.experts(x, routing, mixture.experts)

    def read_rope(self) -> tuple[Rope, int]:
        return read_rope(self.config, self.head_dim)

    def window(self, index: int) -> int | None:
        return None

    def listed_window(self, index: int, slides: bool) -> int | None:
        """The config's `layer_types` decide, if it has any."""
        if (kinds := self.config.get("layer_types")) is not None:
            if not isinstance(kinds, list) or index >= len(kinds):
                raise LoadError("layer_types in the model's config must list every layer")
            if kinds[index] not in ("full_attention", "sliding_attention"):
                raise LoadError(f"layer_types has {kinds[index]!r:.40}, which is not supported")
            slides = kinds[index] == "sliding_attention"
        if not (slides and self.config.get("sliding_window")):
            return None
        size = self.config.size("sliding_window")
        return size if self.is_causal else self.window_radius(size) + 1

    def window_radius(self, size: int) -> int:
        """How many tokens on each side of itself a token sees, where attention is not causal."""
        return size

    def read_layer(self, index: int) -> Layer:
        name, q_width = f"model.layers.{index}", self.num_heads * self.head_dim
        qk_norms = ("q_norm", "k_norm") if self.has_qk_norms else ()
        is_biased = self.config.get("attention_bias") and not self.has_qkv_bias
        return Layer(
            attention_norm=self.read_norm(f"{name}.input_layernorm", self.width),
            qkv=self.read_qkv(f"{name}.self_attn", q_width, self.num_kv_heads * self.head_dim),
            qk_norms=[self.read_norm(f"{name}.self_attn.{x}", self.head_dim) for x in qk_norms],
            rope=self.rope,
            window=self.window(index),
            out=self.read_linear(f"{name}.self_attn.o_proj", self.width, q_width, is_biased),
            mlp_norm=self.read_norm(f"{name}.post_attention_layernorm", self.width),
            mlp=self.read_mlp(index),
        )

    def read_norm(self, name: str, size: int) -> Weight:
        return self.checkpoint.take(f"{name}.weight", size)

    def read_qkv(self, name: str, q_width: int, kv_width: int) -> list[Linear]:
        is_biased = self.config.get("attention_bias") or self.has_qkv_bias
        sizes = {"q": q_width, "k": kv_width, "v": kv_width}
        return [
            self.read_linear(f"{name}.{x}_proj", n, self.width, is_biased) for x, n in sizes.items()
        ]

    def read_mlp(self, index: int) -> Mlp | Mixture:
        return self.read_gated(f"model.layers.{index}.mlp", self.config.size("intermediate_size"))

    def read_gated(
        self, name: str, hidden: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> Mlp:
        is_biased = self.config.get("mlp_bias")
        gate, up = (
            self.read_linear(f"{name}.{x}", hidden, self.width, is_biased) for x in parts[:2]
        )
        down = self.read_linear(f"{name}.{parts[2]}", self.width, hidden, is_biased)
        return Mlp(gate, up, down, self.activation)


def is_bidirectional(config: Config) -> bool:
    is_causal, both_ways = config.get("is_causal", True), config.get("use_bidirectional_attention")
    return bool(both_ways or not is_causal)


def _scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
