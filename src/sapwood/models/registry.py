"""Which class implements which `model_type`."""

from sapwood.core.errors import LoadError
from sapwood.models.config import Config
from sapwood.models.llama import Llama, Mistral, Qwen2, Qwen3
from sapwood.weights.checkpoint import Checkpoint

ARCHITECTURES = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}


def build_model(checkpoint: Checkpoint) -> Llama:
    config = Config(checkpoint.config)
    name = str(config.get("model_type"))
    if name not in ARCHITECTURES:
        raise LoadError(
            f"the architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if quantization := config.section("quantization_config"):
        method = quantization.get("quant_method")
        raise LoadError(f"safetensors quantised with {method!r} are not supported; use a GGUF file")
    return ARCHITECTURES[name](checkpoint)
