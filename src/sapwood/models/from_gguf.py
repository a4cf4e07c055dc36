"""Restates a GGUF file in Hugging Face's terms, so that a model is written for one layout only."""

from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.gguf import GgufFile

CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "max_position_embeddings": "context_length",
    "rope_theta": "rope.freq_base",
}
ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def checkpoint_from_gguf(file: GgufFile, *, dummy: bool) -> Checkpoint:
    config = _config(file)
    weights = {_rename(name): weight for name, weight in file.weights.items()}
    if file.metadata.get("general.architecture") == "llama":
        num_heads = Config(config).size("num_attention_heads")
        num_kv_heads = Config(config).size("num_key_value_heads", num_heads)
        for name, weight in weights.items():
            if ".q_proj." in name or ".k_proj." in name:
                weights[name] = _unpair(weight, num_heads if ".q_proj." in name else num_kv_heads)
    sampling = _pick(file, "general.sampling", SAMPLING_KEYS)
    return Checkpoint(config, sampling, None if dummy else weights)


def _pick(file: GgufFile, prefix: str, keys: dict[str, str]) -> dict[str, Any]:
    found = {ours: file.metadata.get(f"{prefix}.{theirs}") for ours, theirs in keys.items()}
    return {key: value for key, value in found.items() if value is not None}


def _config(file: GgufFile) -> dict[str, Any]:
    architecture = str(file.metadata.get("general.architecture"))
    if architecture == "llama" and file.metadata.get("llama.expert_count"):
        raise LoadError("the architecture 'llama' with a mixture of experts is not supported")
    config = _pick(file, architecture, CONFIG_KEYS)
    slides = architecture == "llama" and config.get("sliding_window")
    config["model_type"] = "mistral" if slides else architecture
    config["tie_word_embeddings"] = "output.weight" not in file.weights
    if embedding := file.weights.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]
    if divisors := file.weights.get("rope_freqs.weight"):
        config["rope_divisors"] = divisors.floats().tolist()

    scaling = _pick(file, architecture, ROPE_KEYS)
    if old_factor := file.metadata.get(f"{architecture}.rope.scale_linear"):
        scaling.setdefault("factor", old_factor)
    if scaling.get("factor") and scaling.setdefault("rope_type", "linear") != "none":
        config["rope_scaling"] = scaling
    return config


def _rename(name: str) -> str:
    match name.split("."):
        case ["blk", index, part, kind] if part in LAYER_NAMES:
            return f"model.layers.{index}.{LAYER_NAMES[part]}.{kind}"
        case [part, kind] if part in TOP_NAMES:
            return f"{TOP_NAMES[part]}.{kind}"
    return name


def _unpair(weight: Weight, num_heads: int) -> Weight:
    """Llama files store the two rows that RoPE turns together side by side; this parts them."""
    if weight.data.size == 0 or weight.shape[0] % (2 * num_heads):
        raise LoadError(f"tensor {weight.name} does not divide into {num_heads} heads")
    order = np.arange(weight.shape[0]).reshape(num_heads, -1, 2).transpose(0, 2, 1)
    return replace(weight, order=order.ravel())
