"""The base class of every model, be it a generator, an encoder, a drafting head or a tower."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sapwood.core.ops import Node, Ops
from sapwood.core.weight import Floats
from sapwood.models.config import Config
from sapwood.models.gguf_layout import GgufLayout
from sapwood.models.scope import Scope
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.quantized import repack_quantized

if TYPE_CHECKING:
    from sapwood.models.vision.base import VisionTower

# Tensors that no prompt of text passes through. Ollama's files have the last three prefixes.
OTHER_MODALITIES = re.compile(
    r"(model\.)?(image_newline$|(vision_tower|vision_model|visual|audio_tower"
    r"|multi_modal_projector|mm_projector|connector|vision_adapter|vision_projection"
    r"|embed_vision|embed_audio|vision_embedder|a|v|mm)\.)"
)


class Architecture(ABC):
    """A model that reads its checkpoint when it is constructed, and records its ops on demand."""

    model_types: ClassVar[list[str]] = []  # The values of config.json's `model_type`.
    gguf: ClassVar[GgufLayout | None] = None  # Without a layout, GGUF files are refused.
    defaults: ClassVar[Mapping[str, Any]] = {}  # For keys that the family's configs may leave out.
    aliases: ClassVar[Mapping[str, str]] = {}  # The usual key, by the family's own spelling of it.
    towers: ClassVar[Mapping[str, type["VisionTower"]]] = {}  # By the outer `model_type`.
    can_embed: ClassVar[bool] = False

    overflows_float16 = is_encoder = takes_images = False
    is_causal = True
    token_types: Floats | None = None  # An encoder's input embedding for each type of token.
    pooling = "lasttoken"  # An encoder's, unless its files name another.
    pooled_layers: Sequence[Callable[[Ops, Node], Node]] = ()  # They run on the pooled state.
    vocab_size: int
    context_length: int
    width: int  # The hidden size.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        stored, aliases = checkpoint.config, self.aliases.items()
        renamed = {usual: stored[own] for own, usual in aliases if stored.get(own) is not None}
        translated = self.translate_config(Config(stored))
        self.config = Config({**self.defaults, **translated, **stored, **renamed})
        self.root = Scope(checkpoint, self.config)

    def translate_config(self, stored: Config) -> dict[str, Any]:
        """Settings that a config gives in an older form. A key that it stores itself wins."""
        return {}

    def with_images(self) -> Self:
        """A model with the same weights, in which images' rows may replace tokens' embeddings."""
        model = copy(self)
        model.takes_images = True
        return model

    @staticmethod
    def rename(name: str) -> str:
        """The name by which the family reads a tensor that a safetensors file has under `name`."""
        return name

    @property
    def weight_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken)

    @property
    def converted_bytes(self) -> int:
        return sum(weight.data.size for weight in self.checkpoint.taken if weight.compute)

    @abstractmethod
    def forward(self, ops: Ops) -> Node:
        """Records the forward pass. It runs at start-up, not for each step."""


def repack_if_quantized(checkpoint: Checkpoint) -> None:
    """Turns a quantised checkpoint's codes and scales into one weight for each layer."""
    config = Config(checkpoint.config)
    if settings := config.section("quantization_config") or config.section("compression_config"):
        repacked = repack_quantized(checkpoint.weights or {}, settings)
        checkpoint.weights = checkpoint.weights and repacked
