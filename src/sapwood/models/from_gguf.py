"""Restates a GGUF file in Hugging Face's terms, so that a model is written for one layout only."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.models.config import Config
from sapwood.models.gguf_config import read_config, read_sampling
from sapwood.weights.checkpoint import Checkpoint, unique
from sapwood.weights.gguf import GgufFile
from sapwood.weights.quantized import restate_fp8

MAX_EXPERTS = 4096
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
STORES_QKV_FUSED = ("gpt2", "phi3")  # Their models cut that tensor themselves.


def checkpoint_from_gguf(file: GgufFile, *, dummy: bool) -> Checkpoint:
    architecture, stored = str(file.metadata.get("general.architecture")), dict(file.weights)
    config, stored_keys = read_config(file.metadata, stored)
    weights = None if dummy else restate_weights(stored, architecture, config)
    return Checkpoint(config, read_sampling(file.metadata), weights, stored_keys=stored_keys)


def restate_weights(
    stored: dict[str, Weight], architecture: str, config: Mapping[str, Any]
) -> dict[str, Weight]:
    names = TOP_NAMES | LAYER_NAMES | OWN_NAMES.get(architecture, {})
    layer = "h" if architecture == "gpt2" else "model.layers"
    parts = unique(_unstacked(stored))
    if architecture not in STORES_QKV_FUSED:
        parts = unique(_unfused(parts, Config(config)))
    weights = unique(
        (_rename(name, names, layer), restate_fp8(x) if x.dtype == "F8_E4M3" else x)
        for name, x in parts.items()
    )
    if architecture in PAIRS_NEIGHBOURS:
        num_heads, num_kv_heads = _count_heads(Config(config))
        for name, weight in weights.items():
            if name.endswith(("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias")):
                weights[name] = _unpair(weight, num_heads if ".q_proj." in name else num_kv_heads)
    return weights


def _count_heads(config: Config) -> tuple[int, int]:
    num_heads = config.size("num_attention_heads")
    return num_heads, config.size("num_key_value_heads", num_heads)


def _unstacked(weights: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """Gives each matrix its `.scale`, and each expert a tensor, under older files' name for it."""
    for name, weight in weights.items():
        stem, _, kind = name.rpartition(".")
        scaled = weights.get(f"{stem}.weight")
        if kind == "scale" and scaled and len(scaled.shape) > 1:
            continue
        if kind != "weight" or len(weight.shape) == 1 or weight.data.size == 0:
            yield name, weight
            continue
        is_stack = stem.endswith("_exps") and len(weight.shape) == 3
        if (count := weight.shape[0] if is_stack else 1) > MAX_EXPERTS:
            raise LoadError(f"tensor {name!r:.80} holds {count:,} experts")
        scales = x.floats() if (x := weights.get(f"{stem}.scale")) else np.ones(count)
        if len(scales) != count or not np.isfinite(scales).all():
            raise LoadError(f"tensor {stem:.80}.scale must hold {count} finite numbers")
        for i, data in enumerate(np.split(weight.data, count)):
            own = replace(weight, shape=weight.shape[is_stack:], data=data, scale=float(scales[i]))
            yield name.replace("_exps.", f".{i}.") if is_stack else name, own


def _unfused(weights: dict[str, Weight], config: Config) -> Iterator[tuple[str, Weight]]:
    """Parts the Q, K and V that the converter's --fuse-qkv has joined."""
    for name, weight in weights.items():
        if not name.endswith((".attn_qkv.weight", ".attn_qkv.bias")):
            yield name, weight
            continue
        num_heads, num_kv_heads = _count_heads(config)
        head_dim, extra = divmod(weight.shape[0], num_heads + 2 * num_kv_heads)
        if extra or not weight.data.size:
            raise LoadError(f"tensor {weight.name} does not divide into the heads of Q, K and V")
        ends = [head_dim * num_heads, head_dim * (num_heads + num_kv_heads)]
        parts = np.split(weight.data.reshape(weight.shape[0], -1), ends)
        for letter, rows in zip("qkv", parts, strict=True):
            data = rows if len(weight.shape) > 1 else rows.reshape(1, -1)
            part = replace(weight, shape=(len(rows), *weight.shape[1:]), data=data)
            yield name.replace("attn_qkv", f"attn_{letter}"), part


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
