"""Reads a LoRA adapter that PEFT wrote, or that llama.cpp converted."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from sapwood.core.errors import LoadError, listing
from sapwood.core.weight import Weight
from sapwood.weights import pytorch, safetensors
from sapwood.weights.files import read_json
from sapwood.weights.gguf import GgufFile
from sapwood.weights.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS

MAX_RANK = 1024
# Keys of adapter_config.json that are honoured, or that the tensors make plain, or that matter only
# in training. Any other that is set is refused, so that a new variant cannot pass for plain LoRA.
KNOWN_KEYS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "lora_dropout", "init_lora_weights", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
# Values of init_lora_weights that leave the base model's weights as they were.
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraPair:
    """One module's A and B, still in the adapter's file."""

    a: Weight  # [rank, input]
    b: Weight  # [output, rank]
    scale: float


def read_peft(folder: Path) -> dict[str, LoraPair]:
    """The pairs in a PEFT folder, by the name of their module."""
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("peft_type", "LORA") != "LORA":
        raise LoadError(f"its peft_type is {config['peft_type']!r:.40}; only LORA is supported")
    refused = [k for k, v in config.items() if k not in KNOWN_KEYS and v and v != "none"]
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in PLAIN_INITS)
    if refused:
        raise LoadError(f"it sets {', '.join(refused):.200}, which is not supported")
    usual, older = (folder / name for name in ADAPTER_WEIGHTS)
    if usual.exists() or not older.exists():
        weights = safetensors.read_file(usual)
    else:
        weights = pytorch.read_file(older)

    def scale(module: str, rank: int) -> float:
        if rank != (declared := _setting(config, "r", "rank_pattern", module)):
            raise LoadError(f"{module} has rank {rank}, and its config says {declared:g}")
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    return _pairs(
        weights, r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight", scale
    )


def read_converted(file: GgufFile) -> dict[str, LoraPair]:
    """The pairs in an adapter that llama.cpp converted, by GGUF's name for their module."""
    metadata = file.metadata
    if metadata.get("adapter.type") != "lora":
        raise LoadError("it is a GGUF file, but not of a LoRA adapter")
    if "adapter.alora.invocation_tokens" in metadata:
        raise LoadError("it sets adapter.alora.invocation_tokens, which is not supported")
    alpha = _number(metadata.get("adapter.lora.alpha", 0), "adapter.lora.alpha")
    return _pairs(file.weights, r"(.+)\.weight\.lora_([ab])", lambda _, rank: alpha / rank or 1)


def _pairs(
    weights: Mapping[str, Weight], pattern: str, scale: Callable[[str, int], float]
) -> dict[str, LoraPair]:
    halves: dict[str, dict[str, Weight]] = {}
    strays = []
    for name, weight in weights.items():
        if (match := re.fullmatch(pattern, name)) and len(weight.shape) == 2:
            halves.setdefault(match[1], {})[match[2].lower()] = weight
        else:
            strays.append(name)
    strays += [x.name for pair in halves.values() if len(pair) < 2 for x in pair.values()]
    if strays or not halves:
        raise LoadError(
            f"these tensors are not pairs of A and B: {listing(strays)}"
            if strays
            else "it has no tensors"
        )
    pairs = {}
    for module, pair in halves.items():
        a, b = pair["a"], pair["b"]
        if not 0 < a.shape[0] == b.shape[1] <= MAX_RANK:
            raise LoadError(
                f"{module} has ranks {a.shape[0]} and {b.shape[1]}; the limit is {MAX_RANK}"
            )
        if {a.dtype, b.dtype} - {"F32", "F16", "BF16"}:
            raise LoadError(f"{module} has type {a.dtype}; an adapter must be F32, F16 or BF16")
        pairs[module] = LoraPair(a, b, scale(module, a.shape[0]))
    return pairs


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """The first pattern that matches the end of the module's name overrides the key."""
    try:
        for pattern, value in (config.get(patterns_key) or {}).items():
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=0.05):
                return _number(value, patterns_key)
    except (regex.error, TimeoutError, AttributeError):
        raise LoadError(f"its {patterns_key} must map simple patterns to numbers") from None
    return _number(config.get(key, 8), key)


def _number(value: Any, key: str) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise LoadError(f"its {key} is {value!r:.40}; expected a number")
    return float(value)
