"""A model's settings and weights, under the names that Hugging Face gives them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.weights import safetensors
from sapwood.weights.converted import FLOAT_TYPES, quantized, transposed
from sapwood.weights.files import read_json

KEPT_AS_FLOATS = (".gate.weight", "wpe.weight")  # Routers and positions: small, and sensitive.
VOCABULARY = ("embed_tokens.weight", "lm_head.weight", "wte.weight")  # Never under 8 bits.


@dataclass
class Checkpoint:
    config: dict[str, Any]
    generation_config: dict[str, Any]
    weights: dict[str, Weight] | None  # None makes random ones.
    taken: list[Weight] = field(default_factory=list)
    quantization: str | None = None  # For matrices of floats, as they are taken.

    @classmethod
    def from_folder(cls, folder: Path, *, dummy: bool) -> "Checkpoint":
        config = read_json(folder / "config.json")
        return cls(
            config | text | {"outer_type": config.get("model_type")}
            if isinstance(text := config.get("text_config"), dict)
            else config,
            read_json(folder / "generation_config.json", required=False),
            None if dummy else safetensors.read_folder(folder),
        )

    def has(self, name: str) -> bool:
        return self.weights is not None and name in self.weights

    def renamed(self, rename: Callable[[str], str]) -> "Checkpoint":
        weights = self.weights and {rename(name): x for name, x in self.weights.items()}
        return replace(self, weights=weights, taken=[])

    def take(self, name: str, *shape: int, is_transposed: bool = False) -> Weight:
        if self.weights is None:
            declared = self.config.get("dtype") or self.config.get("torch_dtype")
            weight = _random_weight(name, shape, str(declared))
        elif name not in self.weights:
            raise LoadError(f"the checkpoint lacks the tensor {name}")
        else:
            weight = self.weights[name]
            if is_transposed and weight.shape == shape[::-1] and weight.dtype in FLOAT_TYPES:
                weight = transposed(weight)
            elif weight.shape != shape or is_transposed:
                raise LoadError(f"tensor {weight.name} has shape {weight.shape}; expected {shape}")
        is_roundable = len(shape) == 2 and shape[1] % 32 == 0 and weight.dtype in FLOAT_TYPES
        if self.quantization and is_roundable and not name.endswith(KEPT_AS_FLOATS):
            weight = quantized(weight, "Q8_0" if name.endswith(VOCABULARY) else self.quantization)
        self.taken.append(weight)
        return weight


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
