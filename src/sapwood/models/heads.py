"""Heads that draft for a model: from its state at one token, and the next token, the one after.

Each is given those states, and exposes its own, which stand in for them further into a draft.
"""

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.ops import Linear, Ops, Tensor
from sapwood.core.weight import Weight
from sapwood.models.audit import audited
from sapwood.models.base import Architecture, project, restate_quantized
from sapwood.models.config import Config
from sapwood.models.llama import HiddenStateSource, Llama
from sapwood.weights.checkpoint import Checkpoint

LAYER = "model.layers.0"
NEVER = -1e4  # A logit, within the range of FP16.


class Head(Llama):
    """Making one taps its target."""

    def __init__(self, checkpoint: Checkpoint, target: Llama) -> None:
        self.target = target
        self.has_qk_norms = checkpoint.has(f"{LAYER}.self_attn.q_norm.weight")
        config = Config(checkpoint.config)
        check_size("vocabulary", config.size("vocab_size"), target.vocab_size)
        width = config.size("target_hidden_size", config.size("hidden_size"))
        check_size("hidden size", width, target.width)
        super().__init__(checkpoint)
        self.context_length = target.context_length
        # t2d repeats d2t, which a head that predicts every token does not need.
        checkpoint.used |= {"model.d2t", "model.t2d"}

    def read_shared(self) -> None:
        """Its own embedding and head if it has them, or else the target's."""
        self.embedding, self.head = self.target.embedding, self.target.head
        if self.checkpoint.has(name := "model.embed_tokens.weight"):
            self.embedding = self.checkpoint.take(name, self.vocab_size, self.width)
        if self.checkpoint.has("model.lm_head.weight"):
            size = self.config.size("draft_vocab_size", self.vocab_size)
            self.head = self.read_linear("model.lm_head", size, self.width)

    def run_layers(self, ops: Ops[Tensor], x: Tensor, first_input: Tensor) -> Tensor:
        for layer in self.layers:
            is_first = layer is self.layers[0]
            normed = first_input if is_first else ops.rms_norm(x, layer.attention_norm, self.eps)
            mixed = self.self_attention(ops, layer, normed)
            if layer is self.layers[-1]:
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = self.finish_layer(ops, layer, x, mixed)
        return x


class Eagle(Head):
    """Its first layer has no norm before attention, and none follows its last."""

    def read_weights(self) -> None:
        for key in ("use_input_layernorm_in_first_layer", "use_last_layernorm"):
            if self.config.get(key):
                raise self.config.invalid(key, "false, in an EAGLE head before the third")
        self.read_shared()
        self.merge = self.read_linear("model.fc", self.width, 2 * self.width)
        self.layers = [self.read_layer(i) for i in range(self.config.size("num_hidden_layers"))]
        self.target.hidden_state_source = HiddenStateSource(is_normed=True)

    def read_norm(self, name: str, size: int) -> Weight:
        is_absent = name == f"{LAYER}.input_layernorm"
        return self.target.final_norm if is_absent else super().read_norm(name, size)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        both = ops.concatenate(ops.embed(self.embedding), ops.input_embeddings(self.width))
        [x] = project(ops, both, self.merge)
        ops.hidden_states(x := self.run_layers(ops, x, x))
        return self.predict(ops, x)


class Eagle3(Head):
    """Reads some of the target's layers, or its last state. It may predict only common tokens."""

    def read_weights(self) -> None:
        self.read_shared()
        self.layers = [self.read_layer(i) for i in range(self.config.size("num_hidden_layers"))]
        self.state_norm = self.read_norm(f"{LAYER}.hidden_norm", self.width)
        self.final_norm = self.read_norm("model.norm", self.width)
        if self.config.get("use_aux_hidden_state", True):
            layers = self.tapped_layers()
            merge = self.read_linear("model.fc", self.width, len(layers) * self.target.width)
            self.target.hidden_state_source = HiddenStateSource(
                layers=layers, merge=merge._replace(site=None)
            )
        else:
            check_size("hidden size", self.width, self.target.width)
            self.checkpoint.used.add("model.fc.weight")  # It merges layers, and none are read.
            self.target.hidden_state_source = HiddenStateSource(is_normed=True)
        self.columns: list[int] = []
        if self.head.weight.shape[0] != self.vocab_size:
            self.widen_head()

    def tapped_layers(self) -> tuple[int, ...]:
        """The layers whose inputs it reads. `eagle_config` names those whose outputs it reads."""
        key, count = "eagle_aux_hidden_state_layer_ids", len(self.target.layers)
        layers = self.config.get(key) or [2, count // 2, count - 3]
        shift = int(layers is self.config.section("eagle_config").get(key))
        is_list = isinstance(layers, list)
        if not is_list or not all(type(i) is int and 0 <= i + shift <= count for i in layers):
            raise LoadError(f"the draft reads layers {layers!r:.60}, and the model has {count}")
        return tuple(i + shift for i in layers)

    def widen_head(self) -> None:
        """Gives it one more row, for all the tokens that it never predicts."""
        size = self.head.weight.shape[0]
        offsets = (self.checkpoint.weights or {}).get("model.d2t")
        if offsets is None or offsets.shape != (size,) or offsets.dtype not in ("I32", "I64"):
            raise LoadError(f"the draft predicts {size} tokens, and lacks a d2t that lists them")
        ids = np.arange(size) + offsets.data.view(f"<i{int(offsets.dtype[1:]) // 8}").ravel()
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise LoadError(f"the draft's d2t names tokens outside the model's {self.vocab_size}")
        columns = np.full(self.vocab_size, size)
        columns[ids] = np.arange(size)
        bias = np.append(np.zeros(size, np.float32), np.float32(NEVER))
        weight = self.head.weight.reordered(np.arange(size + 1) % size)
        self.head, self.columns = Linear(weight, Weight.of("never", bias)), columns.tolist()

    def read_qkv(self, name: str, q_width: int, kv_width: int) -> list[Linear]:
        width = self.width * (1 + name.startswith(f"{LAYER}."))
        sizes = {"q": q_width, "k": kv_width, "v": kv_width}
        return [self.read_linear(f"{name}.{x}_proj", n, width) for x, n in sizes.items()]

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        state = ops.input_embeddings(self.width)
        normed = ops.rms_norm(state, self.state_norm, self.eps)
        token = ops.rms_norm(ops.embed(self.embedding), self.layers[0].attention_norm, self.eps)
        x = normed if self.config.get("norm_before_residual") else state
        ops.hidden_states(x := self.run_layers(ops, x, ops.concatenate(token, normed)))
        logits = self.predict(ops, ops.rms_norm(x, self.final_norm, self.eps))
        return ops.take_columns(logits, self.columns) if self.columns else logits


class MimoPredictor(Head):
    """The multi-token prediction layer that comes inside MiMo's checkpoint."""

    has_qkv_bias = True

    def read_weights(self) -> None:
        self.read_shared()
        self.layers = [self.read_layer(0)]
        self.token_norm, self.state_norm, self.final_norm = (
            self.read_norm(f"{LAYER}.{x}_layernorm", self.width)
            for x in ("token", "hidden", "final")
        )
        self.merge = self.read_linear(f"{LAYER}.input_proj", self.width, 2 * self.width)
        self.target.hidden_state_source = HiddenStateSource()

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        state = ops.rms_norm(ops.input_embeddings(self.width), self.state_norm, self.eps)
        token = ops.rms_norm(ops.embed(self.embedding), self.token_norm, self.eps)
        [x] = project(ops, ops.concatenate(state, token), self.merge)
        x = self.run_layers(ops, x, ops.rms_norm(x, self.layers[0].attention_norm, self.eps))
        ops.hidden_states(x)
        return self.predict(ops, ops.rms_norm(x, self.final_norm, self.eps))


def check_size(what: str, drafts: int, targets: int) -> None:
    if drafts != targets:
        raise LoadError(f"the draft's {what} is {drafts}, and the model's is {targets}")


def is_head(checkpoint: Checkpoint) -> bool:
    names = (name.removeprefix("model.") for name in checkpoint.weights or {})
    return any(name.startswith("fc.") or name.endswith(".hidden_norm.weight") for name in names)


def build_head(checkpoint: Checkpoint | None, target: Architecture) -> Head:
    """The tensors show which kind it is. With no checkpoint, it is the target's own."""
    if not isinstance(target, Llama):
        raise LoadError("a drafting head needs a model of Llama's family")
    if checkpoint is None:
        prefix = "model.mtp_layers.0."
        own = target.checkpoint.renamed(
            lambda x: x.replace(prefix, f"{LAYER}.") if x.startswith(prefix) else None
        )
        if not own.weights:
            raise LoadError("the model has no multi-token prediction layer; MiMo's has one")
        return audited(MimoPredictor(own, target))
    restate_quantized(checkpoint)
    checkpoint = checkpoint.renamed(
        lambda x: "model." + x.removeprefix("model.").replace("midlayer.", "layers.0.")
    )
    checkpoint.config |= Config(checkpoint.config).section("transformer_layer_config")
    checkpoint.config = Config(checkpoint.config).section("eagle_config") | checkpoint.config
    is_third = checkpoint.has(f"{LAYER}.hidden_norm.weight")
    return audited((Eagle3 if is_third else Eagle)(checkpoint, target))
