"""Which class implements which `model_type`."""

import re

from sapwood.core.errors import LoadError
from sapwood.models.audit import audited
from sapwood.models.base import OTHER_MODALITIES, Architecture, restate_quantized
from sapwood.models.bert import Bert, Roberta
from sapwood.models.config import Config
from sapwood.models.gemma import Gemma2, Gemma3
from sapwood.models.gpt2 import Gpt2
from sapwood.models.llama import Llama
from sapwood.models.mixtures import Mixtral, Qwen3Moe
from sapwood.models.phi import Phi3
from sapwood.models.relatives import Granite, Mistral, Qwen2, Qwen3, SmolLM3
from sapwood.models.siglip import family_of
from sapwood.weights.checkpoint import Checkpoint, unique

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "granite": Granite,
    "llama": Llama,
    "mimo": Qwen2,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "smollm3": SmolLM3,
    "xlm-roberta": Roberta,
}


def build_model(checkpoint: Checkpoint) -> Architecture:
    config = Config(checkpoint.config)
    name = str(config.get("model_type"))
    if name not in ARCHITECTURES:
        raise LoadError(
            f"the architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    restate_quantized(checkpoint)
    if checkpoint.weights and config.section("text_config"):  # Beside a vision tower.
        inner = re.compile("language_model\\.|text_model\\.")
        checkpoint.weights = unique((inner.sub("", k), x) for k, x in checkpoint.weights.items())
    elif checkpoint.weights and checkpoint.has("embed_tokens.weight"):  # Saved without its head.
        checkpoint.weights = {
            key if key.startswith("lm_head.") else f"model.{key}": x
            for key, x in checkpoint.weights.items()
        }
    # A tower is audited as a model of its own, if images are served.
    checkpoint.used.update(filter(OTHER_MODALITIES.match, checkpoint.weights or {}))
    model = audited(ARCHITECTURES[name](checkpoint))
    if isinstance(model, Llama):
        model.takes_images = family_of(config) is not None
    return model
