"""The base class of every model, be it a generator, an encoder, a drafting head or a tower."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from sapwood.core.ops import Node, Ops
from sapwood.core.weight import Floats
from sapwood.models.config import Config
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.scope import Scope
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.quantized import repack_quantized

# Tensors that no prompt of text passes through. Ollama's files have the last two prefixes.
OTHER_MODALITIES = re.compile(
    r"(model\.)?(image_newline$|(vision_tower|vision_model|visual|audio_tower"
    r"|multi_modal_projector|connector|v|mm)\.)"
)


class Architecture(ABC):
    """A model that reads its checkpoint when it is constructed, and records its ops on demand."""

    model_types: ClassVar[list[str]] = []  # The values of config.json's `model_type`.
    gguf: ClassVar[GgufLayout | None] = None  # Without a layout, GGUF files are refused.
    defaults: ClassVar[Mapping[str, Any]] = {}  # For keys that the family's configs may leave out.
    can_embed: ClassVar[bool] = False
    can_rerank: ClassVar[bool] = False

    overflows_float16 = is_encoder = is_reranker = takes_images = False
    is_causal = True
    token_types: Floats | None = None  # An encoder's input embedding for each type of token.
    vocab_size: int
    context_length: int
    width: int  # The hidden size.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = Config({**self.defaults, **checkpoint.config})
        self.root = Scope(checkpoint, self.config)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken)

    @property
    def converted_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken if weight.compute)

    @abstractmethod
    def forward(self, ops: Ops) -> Node: ...


def repack_if_quantized(checkpoint: Checkpoint) -> None:
    config = Config(checkpoint.config)
    if settings := config.section("quantization_config") or config.section("compression_config"):
        repacked = repack_quantized(checkpoint.weights or {}, settings)
        checkpoint.weights = checkpoint.weights and repacked
