"""A model's settings and weights, under the names that Hugging Face gives them."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight, as_floats
from sapwood.weights import safetensors
from sapwood.weights.converted import FLOAT_TYPES, PIECE_WEIGHTS, quantized, transposed
from sapwood.weights.files import read_json
from sapwood.weights.hub import ADAPTER_CONFIG, MODELOPT_CONFIG, is_whole

# Routers, gates and positions are small, and sensitive to rounding.
KEPT_AS_FLOATS = (
    ".gate.weight",
    ".shared_expert_gate.weight",
    "wpe.weight",
    *(f".router{x}.weight" for x in ("", ".layer", ".proj")),
    *("position_bias", "_hc.fn", "hc_fn", "block_inject_weight.weight", "weights_proj.weight"),
    *(f"{x}_embeddings.weight" for x in ("position", "token_type")),
    *(f"{x}.weight" for x in ("relative_attention_bias", "classifier", "classifier.out_proj")),
    "score.weight",
)
# These are rounded to 8 bits at least.
VOCABULARY = (
    "embed_tokens.weight",
    "embed_tokens_per_layer.weight",
    "lm_head.weight",
    "wte.weight",
    "model.embeddings.weight",
    "word_embeddings.weight",
    "tok_embeddings.weight",
)
LAYER_COUNTS = ("num_hidden_layers", "n_layer")


@dataclass
class Checkpoint:
    """A model's config and unread tensors, and a record of which of them the model has taken."""

    config: dict[str, Any]
    generation_config: dict[str, Any]
    weights: dict[str, Weight] | None  # None for --load-format dummy, which makes random weights.
    taken: list[Weight] = field(default_factory=list)
    quantization: str | None = None  # The type to which `take` rounds matrices of floats.
    used: set[str] = field(default_factory=set)  # The keys of `weights` that are accounted for.
    skipped_layers: range = range(0)  # Layers that are stored, and left out on purpose.
    stored_keys: dict[str, str] = field(default_factory=dict)  # A GGUF file's names for settings.

    @classmethod
    def from_folder(cls, folder: Path, *, dummy: bool) -> "Checkpoint":
        # transformers would apply an adapter unasked, and vLLM would not.
        if (folder / ADAPTER_CONFIG).exists() and is_whole(folder):
            raise LoadError(
                f"{folder} holds a LoRA adapter ({ADAPTER_CONFIG}): name the base model in a "
                "folder without it, and the adapter with --lora-modules"
            )
        config = read_json(folder / "config.json")
        if isinstance(text := config.get("text_config"), dict):
            # transformers ties the head of a model with a vision tower by the outer config's key.
            ties = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
            config = config | text | ties | {"outer_type": config.get("model_type")}
        if modelopt := read_json(folder / MODELOPT_CONFIG, required=False).get("quantization"):
            config["quantization_config"] = _with_modelopt(config, modelopt)
        generation_config = read_json(folder / "generation_config.json", required=False)
        return cls(config, generation_config, None if dummy else safetensors.read_folder(folder))

    def has(self, name: str) -> bool:
        return self.weights is not None and name in self.weights

    def stored_name(self, name: str) -> str:
        return (self.weights or {})[name].name

    def override(self, changes: Mapping[str, Any]) -> None:
        """Changes the config. Layers that this cuts off are skipped, as are MTP layers."""
        if isinstance(text := changes.get("text_config"), dict):
            changes = {**changes, **text}
        stored, self.config = self.config, {**self.config, **changes}
        # A change to RoPE in one spelling must win over what is stored in the other.
        rope = stored.get("rope_parameters")
        if changes.get("rope_parameters") and "rope_scaling" not in changes:
            self.config.pop("rope_scaling", None)
        elif changes.get("rope_theta") and isinstance(rope, dict) and "rope_theta" in rope:
            self.config["rope_parameters"] = rope | {"rope_theta": changes["rope_theta"]}
        extra = stored.get("num_nextn_predict_layers")
        for key in LAYER_COUNTS:
            if type(first := self.config.get(key)) is int and type(end := stored.get(key)) is int:
                end += extra if type(extra) is int else 0
                self.skipped_layers = max(self.skipped_layers, range(first, end), key=len)

    def renamed(self, rename: Callable[[str], str | None]) -> "Checkpoint":
        """A copy for another model to read. Tensors that are renamed to None are left out."""
        pairs = ((rename(name), x) for name, x in (self.weights or {}).items())
        weights = self.weights and unique((name, x) for name, x in pairs if name is not None)
        return replace(self, weights=weights, taken=[], used=set())

    def is_tied(self, name: str, other: str) -> bool:
        """Whether a matrix is absent or a copy of another, which can then stand for it."""
        if self.weights is None or name not in self.weights:
            return True
        if is_copy := other in self.weights and _are_equal(self.weights[name], self.weights[other]):
            self.used.add(name)
        return is_copy

    def take(self, name: str, *shape: int, is_transposed: bool = False) -> Weight:
        """A tensor, which must have this shape. It then counts as used."""
        if self.weights is None:
            declared = self.config.get("dtype") or self.config.get("torch_dtype")
            weight = _random_weight(name, shape, str(declared))
        elif name not in self.weights:
            raise LoadError(f"the checkpoint lacks the tensor {name}")
        else:
            weight = self.weights[name]
            if is_transposed and weight.shape == shape[::-1] and weight.dtype in FLOAT_TYPES:
                weight = transposed(weight)
            elif not is_transposed and _without_ones(weight.shape) == _without_ones(shape):
                weight = weight if weight.shape == shape else replace(weight, shape=shape)
            else:
                raise LoadError(f"tensor {weight.name} has shape {weight.shape}; expected {shape}")
        is_roundable = len(shape) == 2 and shape[1] % 32 == 0 and weight.dtype in FLOAT_TYPES
        if self.quantization and is_roundable and not name.endswith(KEPT_AS_FLOATS):
            weight = quantized(weight, "Q8_0" if name.endswith(VOCABULARY) else self.quantization)
        self.used.add(name)
        self.taken.append(weight)
        return weight


def unique(weights: Iterable[tuple[str, Weight]]) -> dict[str, Weight]:
    """A dict of the pairs. Two tensors of one name are refused, since one would go unread."""
    by_name: dict[str, Weight] = {}
    for name, weight in weights:
        if (first := by_name.setdefault(name, weight)) is not weight:
            raise LoadError(f"tensors {first.name:.100} and {weight.name:.100} are for one place")
    return by_name


def _with_modelopt(config: Mapping[str, Any], settings: object) -> object:
    """ModelOpt has a file of its own. Only its later versions repeat that in config.json."""
    own = config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise LoadError(f"the quantization in {MODELOPT_CONFIG} is not an object")
    return {"quant_method": "modelopt", **settings, **own} if isinstance(own, dict) else own


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Files differ in axes of size 1, as in a convolution's [channel, 1, tap]. The bytes do not."""
    return (*(size for size in shape[:-1] if size != 1), *shape[-1:])


def _are_equal(a: Weight, b: Weight) -> bool:
    are_floats = a.dtype in FLOAT_TYPES and b.dtype in FLOAT_TYPES
    if (a.shape, a.scale) != (b.shape, b.scale) or len(a.shape) != 2 or not a.data.size:
        return False
    step = PIECE_WEIGHTS // a.shape[1] + 1
    pieces = ((x, y) for (_, x), (_, y) in zip(a.pieces(step), b.pieces(step), strict=True))
    if a.dtype == b.dtype:
        return all(np.array_equal(x, y) for x, y in pieces)
    return are_floats and all(
        np.array_equal(as_floats(x, a.dtype), as_floats(y, b.dtype)) for x, y in pieces
    )


def _random_weight(name: str, shape: tuple[int, ...], declared_dtype: str) -> Weight:
    """Each row is the one before, shifted by one, so that a matrix takes no memory until loaded."""
    num_rows, num_columns = (1, *shape)[-2:]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.standard_normal(num_rows + num_columns - 1, np.float32)
    values *= num_columns**-0.5
    values += name.endswith("norm.weight")
    dtype = {"float32": "F32", "float16": "F16"}.get(declared_dtype, "BF16")
    if dtype == "BF16":
        raw = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    else:
        raw = values.astype(declared_dtype).tobytes()
    size = safetensors.ELEMENT_BYTES[dtype]
    data = np.ndarray((num_rows, num_columns * size), np.uint8, raw, strides=(size, 1))
    return Weight(name, dtype, shape, data)
