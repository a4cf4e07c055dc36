"""What a model's headers say of it, for listing it without loading it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.errors import LoadError, first_line
from sapwood.core.options import EngineOptions
from sapwood.engine.encoders.loading import is_encoder, is_reranker
from sapwood.engine.inputs.towers import read_tower
from sapwood.engine.startup.checkpoints import Opened, open_checkpoint, open_tokenizer
from sapwood.models.registry import architectures, build_model
from sapwood.text.tokenizer import Tokenizer
from sapwood.weights import hub
from sapwood.weights.gguf import GgufFile

# For safetensors: the GGUF key that clients look for, after the architecture, and the config's.
SIZE_KEYS = {
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "block_count": ("num_hidden_layers", "n_layer"),
}
MAX_LISTED_ITEMS = 5  # A longer list of metadata, such as a vocabulary, is shown as empty.


@dataclass(frozen=True)
class Description:
    """A model's kind, format and size, as `sapwood list` and Ollama's routes show them."""

    kind: Literal["generate", "embed", "rerank"] | None = None
    problem: str | None = None  # Why it has no kind.
    format: str = ""
    family: str = ""
    quantization: str = ""
    num_parameters: int = 0
    num_bytes: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict)  # Under a GGUF file's keys.

    def size(self, key: str) -> int | None:
        """One of `SIZE_KEYS`."""
        return value if type(value := self.metadata.get(f"{self.family}.{key}")) is int else None


def describe(options: EngineOptions) -> Description:
    try:
        with hub.without_downloads():
            return _describe(open_checkpoint(options), options)
    except Exception as error:  # Whatever one model's files hold, the others are still listed.
        return Description(problem=first_line(error))


def read_inputs(options: EngineOptions) -> tuple[Tokenizer, bool]:
    """A generator's tokenizer, and whether it takes images. This loads no weights."""
    with hub.without_downloads():
        source, checkpoint = open_checkpoint(options)
        tower = read_tower(source, build_model(checkpoint), options)
        return open_tokenizer(source, options), tower is not None


def _describe(opened: Opened, options: EngineOptions) -> Description:
    source, checkpoint = opened
    if (family := str(checkpoint.config.get("model_type"))) not in architectures():
        raise LoadError(f"the architecture {family!r:.80} is not supported")
    if isinstance(source, GgufFile):
        family, weights = str(source.metadata["general.architecture"]), source.weights
        metadata = {key: _listed(value) for key, value in source.metadata.items()}
    else:
        metadata, weights = {"general.architecture": family}, checkpoint.weights or {}
        for key, names in SIZE_KEYS.items():
            metadata[f"{family}.{key}"] = next(
                filter(None, map(checkpoint.config.get, names)), None
            )
    sizes = Counter[str]()
    for weight in weights.values():
        sizes[weight.dtype] += weight.data.size
    num_parameters = sum(math.prod(weight.shape) for weight in weights.values())
    encoder_kind: Literal["embed", "rerank"] = "rerank" if is_reranker(opened) else "embed"
    return Description(
        encoder_kind if is_encoder(opened, options) else "generate",
        format="gguf" if isinstance(source, GgufFile) else "safetensors",
        family=family,
        quantization=_file_type(metadata) or max(sizes, key=lambda x: sizes[x], default=""),
        num_parameters=num_parameters,
        num_bytes=sizes.total(),
        metadata={"general.parameter_count": num_parameters} | metadata,
    )


def _listed(value: Any) -> Any:
    """A value of metadata as JSON can hold it."""
    if isinstance(value, list):
        return [_listed(x) for x in value] if len(value) <= MAX_LISTED_ITEMS else []
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _file_type(metadata: Mapping[str, Any]) -> str:
    """The name of a GGUF file's mix of types, such as Q4_K_M."""
    from gguf.constants import LlamaFileType

    names = (x.name for x in LlamaFileType if x == metadata.get("general.file_type"))
    return next(names, "").partition("_")[2]
