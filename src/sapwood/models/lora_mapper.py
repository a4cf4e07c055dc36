"""Fits an adapter's pairs to a model's layers, however the model has cut and reordered those."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sapwood.core.errors import LoadError, listing
from sapwood.core.ops.products import AdapterWeights, Linear, LoraTarget, LoraWeights
from sapwood.core.weight import Indices
from sapwood.models.base import OTHER_MODALITIES
from sapwood.models.config import Config
from sapwood.models.from_gguf import to_transformers_layout
from sapwood.models.registry import gguf_layout
from sapwood.weights.gguf import is_gguf, read_gguf
from sapwood.weights.lora import LoraPair, read_converted, read_peft

WRAPPERS = re.compile(r"^((model|transformer|backbone|language_model|text_model)\.)*")


class LoraMapper:
    """Reads LoRA adapters for one model, and maps their modules to its linear layers."""

    def __init__(self, layers: Mapping[LoraTarget, Linear], config: Mapping[str, object]) -> None:
        self._config = config
        # For each module, its layers: (target, input width, order of columns). No weight is kept.
        self._parts: dict[str, list[tuple[LoraTarget, int, Indices | None]]] = {}
        for target, layer in layers.items():
            columns = layer.weight.columns if target.columns is None else np.array(target.columns)
            part = target, layer.weight.shape[1], columns
            self._parts.setdefault(WRAPPERS.sub("", target.module), []).append(part)

    def read(self, path: Path) -> dict[str, LoraPair]:
        """Checks an adapter's headers against the model. A vision tower's pairs are not checked."""
        pairs = self._read_gguf(path) if is_gguf(path) else read_peft(path)
        pairs = {WRAPPERS.sub("", module): pair for module, pair in pairs.items()}
        text = {module: x for module, x in pairs.items() if not OTHER_MODALITIES.match(module)}
        if unknown := [x.a.name for key, x in (text or pairs).items() if key not in self._parts]:
            raise LoadError(f"these tensors match no layer that can be adapted: {listing(unknown)}")
        for module, pair in text.items():
            target, width, _ = self._parts[module][0]
            if (shape := (pair.b.shape[0], pair.a.shape[1])) != (target.num_rows, width):
                raise LoadError(
                    f"it is for another model: its {module} is {shape[0]} by {shape[1]}, "
                    f"and this model's is {target.num_rows} by {width}"
                )
        return pairs

    def adapter_weights(self, pairs: Mapping[str, LoraPair]) -> AdapterWeights:
        """The weights are copied, so that they match their digest even if the file changes."""
        weights = {}
        for module, stored in pairs.items():
            if OTHER_MODALITIES.match(module):
                continue
            pair = LoraPair(stored.a.copied(), stored.b.copied(), stored.scale)
            a, b, dtype = pair.a.whole(), pair.b.whole(), pair.a.dtype
            if pair.b.dtype != dtype:
                a, b, dtype = pair.a.matrix().view(np.uint8), pair.b.matrix().view(np.uint8), "F32"
            for target, width, columns in self._parts[module]:
                cells = a if columns is None else a.reshape(len(a), width, -1).take(columns, 1)
                rows = b if target.rows is None else b[list(target.rows)]
                weights[target] = LoraWeights(cells.reshape(len(a), -1), rows, dtype, pair.scale)
        return weights

    def _read_gguf(self, path: Path) -> dict[str, LoraPair]:
        pairs = read_converted(file := read_gguf(path))
        _, layout = gguf_layout(str(file.metadata.get("general.architecture")))
        if not layout.reads_adapters:
            raise LoadError(f"an adapter for {layout.architecture} must be PEFT's, not a GGUF file")
        by_name = {pair.b.name: pair for pair in pairs.values()}
        ups = {f"{module}.weight": pair.b for module, pair in pairs.items()}
        return {
            name.removesuffix(".weight"): LoraPair(by_name[b.name].a, b, by_name[b.name].scale)
            for name, b in to_transformers_layout(ups, layout, Config(self._config)).items()
        }


def changes_vision(pairs: Mapping[str, LoraPair]) -> bool:
    """Whether an adapter changes the vision tower. Training on text leaves its Bs at zero."""
    ups = (pair.b for module, pair in pairs.items() if OTHER_MODALITIES.match(module))
    return any(b.copied().matrix().any() for b in ups)
