"""Restates a GGUF file in Hugging Face's terms, so that a model is written for one layout only."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.gguf import GgufFile

MAX_EXPERTS = 4096
ORIGINAL = "original_max_position_embeddings"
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
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "n_positions": "context_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}
ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    ORIGINAL: "rope.scaling.original_context_length",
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
    "attn_qkv": "self_attn.qkv_proj",
    "ffn_gate_inp": "mlp.gate",
}
GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GPT2_NAMES = {
    **{"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
    **{"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"},
    **{"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
}
OWN_NAMES = {
    "gemma2": GEMMA_NAMES,
    "gemma3": GEMMA_NAMES,
    "gpt2": GPT2_NAMES,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
PAIRS_NEIGHBOURS = ("llama", "granite", "smollm3")
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def checkpoint_from_gguf(file: GgufFile, *, dummy: bool) -> Checkpoint:
    architecture = str(file.metadata.get("general.architecture"))
    config = _config(file, architecture)
    weights = restate_weights(file.weights, architecture, config)
    sampling = _pick(file, "general.sampling", SAMPLING_KEYS)
    return Checkpoint(config, sampling, None if dummy else weights)


def restate_weights(
    stored: dict[str, Weight], architecture: str, config: Mapping[str, Any]
) -> dict[str, Weight]:
    names = TOP_NAMES | LAYER_NAMES | OWN_NAMES.get(architecture, {})
    layer = "h" if architecture == "gpt2" else "model.layers"
    weights = {_rename(name, names, layer): weight for name, weight in _unstacked(stored)}
    if architecture in PAIRS_NEIGHBOURS:
        num_heads = Config(config).size("num_attention_heads")
        num_kv_heads = Config(config).size("num_key_value_heads", num_heads)
        for name, weight in weights.items():
            if ".q_proj." in name or ".k_proj." in name:
                weights[name] = _unpair(weight, num_heads if ".q_proj." in name else num_kv_heads)
    return weights


def _pick(file: GgufFile, prefix: str, keys: dict[str, str]) -> dict[str, Any]:
    found = {ours: file.metadata.get(f"{prefix}.{theirs}") for ours, theirs in keys.items()}
    return {key: value for key, value in found.items() if value is not None}


def _config(file: GgufFile, architecture: str) -> dict[str, Any]:
    config = _pick(file, architecture, CONFIG_KEYS) | {"is_gguf": True, "model_type": architecture}
    _add_particulars(config, file, architecture)
    config["tie_word_embeddings"] = "output.weight" not in file.weights
    if embedding := file.weights.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]
    if divisors := file.weights.get("rope_freqs.weight"):
        config["rope_divisors"] = divisors.floats().tolist()

    scaling = _pick(file, architecture, ROPE_KEYS)
    if old_factor := file.metadata.get(f"{architecture}.rope.scale_linear"):
        scaling.setdefault("factor", old_factor)
    if scaling.get("rope_type") == "none":
        config.pop("rope_scaling", None)
    elif scaling.get("factor"):
        config["rope_scaling"] = {"rope_type": "linear", **scaling}
    return config


def _add_particulars(config: dict[str, Any], file: GgufFile, architecture: str) -> None:
    """What llama.cpp knows from an architecture's name, and so its files leave out."""
    sizes = Config(config)
    if architecture == "llama" and (config.get("num_experts") or config.get("sliding_window")):
        config["model_type"] = "mixtral" if config.get("num_experts") else "mistral"
    elif architecture == "qwen3moe":
        config |= {"model_type": "qwen3_moe", "norm_topk_prob": True}
    elif architecture in GEMMA_27B_LAYERS:
        share = sizes.size("hidden_size") // sizes.size("num_attention_heads")
        is_27b = config.get("num_hidden_layers") == GEMMA_27B_LAYERS[architecture]
        config["query_pre_attn_scalar"] = share if is_27b else config.setdefault("head_dim", share)
        if isinstance(config.get("sliding_window_pattern"), list):
            slides = config.pop("sliding_window_pattern")
            config["layer_types"] = ["sliding_attention" if x else "full_attention" for x in slides]
        # Ollama's files leave out the scaling that gives the larger sizes their context.
        if sizes.size("max_position_embeddings") >= 131_072 and architecture == "gemma3":
            config["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    elif architecture == "granite" and not config.get("attention_multiplier"):
        config["attention_multiplier"] = (
            sizes.size("num_attention_heads") / sizes.size("hidden_size")
        ) ** 0.5
    elif architecture == "phi3":
        keys = {"turning": "rope.dimension_count", "attention_factor": "rope.scaling.attn_factor"}
        own = _pick(file, architecture, keys | {"original": ROPE_KEYS[ORIGINAL]})
        dim = sizes.size("head_dim", sizes.size("hidden_size") // sizes.size("num_attention_heads"))
        config["partial_rotary_factor"] = Config(own).size("turning", dim) / dim
        factors = {x: file.weights.get(f"rope_factors_{x}.weight") for x in ("long", "short")}
        if listed := {f"{k}_factor": v.floats().tolist() for k, v in factors.items() if v}:
            config["rope_scaling"] = {
                "rope_type": "longrope",
                ORIGINAL: own.get("original"),
                **own,
                **listed,
            }


def _unstacked(weights: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """Gives each expert a tensor of its own, under the name that older files have for it."""
    for name, weight in weights.items():
        if not name.endswith("_exps.weight") or len(weight.shape) != 3 or weight.data.size == 0:
            yield name, weight
        elif weight.shape[0] > MAX_EXPERTS:
            raise LoadError(f"tensor {name!r:.80} holds {weight.shape[0]:,} experts")
        else:
            for i, data in enumerate(np.split(weight.data, weight.shape[0])):
                yield (
                    name.replace("_exps.", f".{i}."),
                    replace(weight, shape=weight.shape[1:], data=data),
                )


def _rename(name: str, names: dict[str, str], layer: str) -> str:
    match name.split("."):
        case ["blk", index, part, kind] if part in names:
            return f"{layer}.{index}.{names[part]}.{kind}"
        case ["blk", index, part, expert, kind]:
            return f"{layer}.{index}.mlp.experts.{expert}.{part.removeprefix('ffn_')}_proj.{kind}"
        case [part, kind] if part in names:
            return f"{names[part]}.{kind}"
    return name


def _unpair(weight: Weight, num_heads: int) -> Weight:
    """Llama files store the two rows that RoPE turns together side by side; this parts them."""
    if weight.data.size == 0 or weight.shape[0] % (2 * num_heads):
        raise LoadError(f"tensor {weight.name} does not divide into {num_heads} heads")
    order = np.arange(weight.shape[0]).reshape(num_heads, -1, 2).transpose(0, 2, 1)
    return replace(weight, order=order.ravel())
