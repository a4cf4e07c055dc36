"""What every architecture is made from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.ops import Activation, Linear, LoraTarget, Mlp, Ops, Tensor
from sapwood.core.weight import Indices, Weight
from sapwood.models.config import Config
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.quantized import restate

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
}
# Tensors that no prompt of text passes through. Ollama's files have the last two prefixes.
OTHER_MODALITIES = re.compile(
    r"(model\.)?(image_newline$|(vision_tower|vision_model|visual|audio_tower"
    r"|multi_modal_projector|connector|v|mm)\.)"
)


class Architecture(ABC):
    defaults: ClassVar[Mapping[str, Any]] = {}  # For keys that its configs may leave out.
    overflows_float16 = is_encoder = False
    is_causal = True
    vocab_size: int
    context_length: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = Config({**self.defaults, **checkpoint.config})

    @property
    def weight_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken)

    @property
    def converted_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken if weight.compute)

    @abstractmethod
    def forward(self, ops: Ops[Tensor]) -> Tensor: ...

    def read_activation(self, key: str) -> Activation:
        if (name := str(self.config.get(key, "silu"))) not in ACTIVATIONS:
            raise self.config.invalid(key, f"one of {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[name]

    def read_linear(self, name: str, rows: int, columns: int, biased: bool = False) -> Linear:
        weight = self.checkpoint.take(f"{name}.weight", rows, columns)
        biased = biased or self.checkpoint.has(f"{name}.bias")
        bias = self.checkpoint.take(f"{name}.bias", rows) if biased else None
        return Linear(weight, bias, LoraTarget(name, rows))

    def read_head(self, embedding_name: str, embedding: Weight, *, ties: bool) -> Linear:
        """A stored head that differs from the embeddings is kept, as transformers keeps it."""
        is_shared = ties and self.checkpoint.is_tied("lm_head.weight", embedding_name)
        rows, columns = embedding.shape
        return Linear(embedding) if is_shared else self.read_linear("lm_head", rows, columns)

    def read_layer_norm(self, name: str, width: int) -> tuple[Weight, Weight]:
        take = self.checkpoint.take
        return take(f"{name}.weight", width), take(f"{name}.bias", width)


def restate_quantized(checkpoint: Checkpoint) -> None:
    config = Config(checkpoint.config)
    if settings := config.section("quantization_config") or config.section("compression_config"):
        restated = restate(checkpoint.weights or {}, settings)
        checkpoint.weights = checkpoint.weights and restated


def rows_of(layer: Linear, rows: Indices) -> Linear:
    if site := layer.site:
        site = replace(site, rows=tuple((np.take(site.rows, rows) if site.rows else rows).tolist()))
    return Linear(layer.weight.reordered(rows), layer.bias and layer.bias.reordered(rows), site)


def split(layer: Linear, *sizes: int) -> list[Linear]:
    """The layers that a checkpoint has stacked into one."""
    return [rows_of(layer, x) for x in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]


def project(ops: Ops[Tensor], x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    """`ops.linear`, for weights whose columns may be in another order, as GPTQ can leave them."""
    if not _share_columns(layers):
        return [project(ops, x, layer)[0] for layer in layers]
    return ops.linear(_for_columns(ops, x, layers[0]), *layers)


def feed_forward(ops: Ops[Tensor], x: Tensor, mlp: Mlp) -> Tensor:
    """Likewise for `ops.mlp`."""
    if mlp.up and not _share_columns([mlp.gate, mlp.up]):
        raise LoadError(f"{mlp.gate.weight.name} and {mlp.up.weight.name} differ in column order")
    if (hidden := mlp.down.weight.columns) is not None:
        mlp = mlp._replace(gate=rows_of(mlp.gate, hidden), up=mlp.up and rows_of(mlp.up, hidden))
    return ops.mlp(_for_columns(ops, x, mlp.gate), mlp)


def _share_columns(layers: Sequence[Linear]) -> bool:
    orders = (layer.weight.columns for layer in layers)
    return len({None if order is None else order.tobytes() for order in orders}) == 1


def _for_columns(ops: Ops[Tensor], x: Tensor, layer: Linear) -> Tensor:
    order = layer.weight.columns
    return x if order is None else ops.take_columns(x, order.tolist())
