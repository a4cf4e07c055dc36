"""Finds the class in `families/` for a checkpoint, and builds the model."""

import functools
import importlib
import pkgutil
import re
from dataclasses import replace

from sapwood.core.errors import LoadError
from sapwood.models import families
from sapwood.models.audit import audited
from sapwood.models.base import OTHER_MODALITIES, Architecture, repack_if_quantized
from sapwood.models.config import Config
from sapwood.models.gguf_layout import GgufLayout
from sapwood.weights.checkpoint import Checkpoint, unique
from sapwood.weights.experts import unstack_experts

TEXT_MODEL_PREFIX = re.compile(r"language_model\.|text_model\.")


@functools.cache
def architectures() -> dict[str, type[Architecture]]:
    """Every class in `families/` that declares `model_types`, by each of those."""
    found: dict[str, type[Architecture]] = {}
    for file in pkgutil.iter_modules(families.__path__):
        for value in vars(importlib.import_module(f"{families.__name__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Architecture):
                for model_type in vars(value).get("model_types", ()):
                    assert found.get(model_type, value) is value, f"two classes are {model_type}"
                    found[model_type] = value
    return dict(sorted(found.items()))


def gguf_layout(architecture: str) -> tuple[str, GgufLayout]:
    """The `model_type` and the layout of a GGUF file. `build_model` refuses an unknown one."""
    for family in architectures().values():
        layout = vars(family).get("gguf")
        if layout and architecture in (layout.architecture, *layout.other_architectures):
            return family.model_types[0], replace(layout, architecture=architecture)
    return architecture, GgufLayout(architecture)


def build_model(checkpoint: Checkpoint) -> Architecture:
    """Renames and repacks a checkpoint's tensors, has its family read them, and audits the rest."""
    config = Config(checkpoint.config)
    name = str(config.get("model_type"))
    if name == "clip" and config.get("is_gguf"):
        raise LoadError("this GGUF file is a vision tower: give it as --mmproj, beside its model")
    if not (family := architectures().get(name)):
        raise LoadError(
            f"the architecture {name!r} is not supported; these are: {', '.join(architectures())}"
        )
    if config.get("is_gguf") and not vars(family).get("gguf"):
        what = "an encoder" if family.is_encoder else f"a model of type {name}"
        raise LoadError(f"{what} must come as safetensors, not as GGUF")
    if checkpoint.weights and not config.get("is_gguf"):
        checkpoint.weights = unique((family.rename(k), x) for k, x in checkpoint.weights.items())
    checkpoint.weights = checkpoint.weights and unstack_experts(checkpoint.weights)
    repack_if_quantized(checkpoint)
    _normalize_prefixes(checkpoint)
    # A vision tower is audited as a model of its own, if images are served.
    checkpoint.used.update(filter(OTHER_MODALITIES.match, checkpoint.weights or {}))
    return audited(family(checkpoint))


def _normalize_prefixes(checkpoint: Checkpoint) -> None:
    """Names the text model's tensors as a checkpoint of a language model alone would."""
    if not (weights := checkpoint.weights):
        return
    is_beside_tower = Config(checkpoint.config).section("text_config")
    if is_beside_tower or checkpoint.has("model.language_model.embed_tokens.weight"):
        checkpoint.weights = unique((TEXT_MODEL_PREFIX.sub("", k), x) for k, x in weights.items())
    elif checkpoint.has("embed_tokens.weight"):  # It was saved without its head.
        checkpoint.weights = {
            key if key.startswith("lm_head.") else f"model.{key}": x for key, x in weights.items()
        }
