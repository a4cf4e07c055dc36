"""Writes a Hugging Face checkpoint as GGUF with the `gguf` package, and nothing of Sapwood's.

It serves tests that need a file with particular contents, and machines without the files from
llama.cpp's own converter, against which tests/loading/test_converter.py checks it.
"""

import json
import math
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.support import gguf_hybrids

ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
OTHER_NAMES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    **gguf_hybrids.ARCHITECTURES,
}
PAIRS_NEIGHBOURS = ("llama", "granite", "smollm3")
# The writer's method for each key of a config.
SETTERS = {
    "num_hidden_layers n_layer": "block_count",
    "max_position_embeddings n_positions": "context_length",
    "hidden_size n_embd": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads n_head": "head_count",
    "num_key_value_heads": "head_count_kv",
    "rms_norm_eps": "layer_norm_rms_eps",
    "layer_norm_epsilon": "layer_norm_eps",
    "head_dim": "key_length value_length",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def convert(folder, out, dtype="BF16", pre="smollm", edit=None, **writer_options):
    """`edit(writer)` may add to the file before it is written."""
    config = json.loads((folder / "config.json").read_text())
    architecture = OTHER_NAMES.get(config["model_type"], config["model_type"])
    if architecture == "gpt2":  # Its configs ignore these two.
        config["intermediate_size"] = config["n_inner"] or 4 * config["n_embd"]
        config["num_key_value_heads"] = None
    writer = gguf.GGUFWriter(out, architecture, **writer_options)
    add_config(writer, config)
    add_tokenizer(writer, folder, config, pre)
    add_tensors(writer, folder, config, architecture, gguf.GGMLQuantizationType[dtype])
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def adding(keys=(), tensors=(), without=()):
    """An `edit` that sets keys and adds tensors by their full names, and drops other keys."""

    def edit(writer):
        for key in without:
            del writer.kv_data[0][key]
        for key, value in dict(keys).items():
            writer.kv_data[0].pop(key, None)
            kinds = gguf.GGUFValueType
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, values in dict(tensors).items():
            writer.add_tensor(name, np.asarray(values, np.float32))

    return edit


def add_config(writer, config):
    for keys, setters in SETTERS.items():
        for value in filter(None, map(config.get, keys.split())):
            for setter in setters.split():
                getattr(writer, f"add_{setter}")(value)
    if config["model_type"] in gguf_hybrids.ARCHITECTURES:
        gguf_hybrids.add_config(writer, config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    if theta := rope.get("rope_theta") or config.get("rope_theta"):
        writer.add_rope_freq_base(theta)
    if rope.get("rope_type") == "longrope":
        original = config["original_max_position_embeddings"]
        growth = math.log(config["max_position_embeddings"] / original, original)
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + growth))
        writer.add_rope_dimension_count(2 * len(rope["long_factor"]))
        for kind in ("long", "short"):
            writer.add_tensor(f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"]))
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def add_tokenizer(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = {i: (text, gguf.TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    rows = [
        tokens.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config["vocab_size"])
    ]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )


def add_tensors(writer, folder, config, architecture, dtype):
    num_layers = config.get("num_hidden_layers") or config["n_layer"]
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], num_layers)
    tensors = stacked_tensors(folder)
    if config["model_type"] in gguf_hybrids.ARCHITECTURES:
        tensors = gguf_hybrids.converted(tensors, config)
    for name, tensor in tensors:
        tensor, part = tensor.float(), name.split(".")[-2]
        if architecture in PAIRS_NEIGHBOURS and part in ("q_proj", "k_proj"):
            # llama.cpp turns neighbouring rows together, where transformers turns halves.
            count = config["num_attention_heads" if part == "q_proj" else "num_key_value_heads"]
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        elif architecture.startswith("gemma") and part.endswith("norm"):
            tensor = tensor + 1
        elif architecture == "gpt2" and part.startswith("c_"):
            tensor = tensor.t()
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        values = tensor.contiguous().numpy()
        if values.ndim == 1 or part in ("gate", "shared_expert_gate", "conv1d", "wpe"):
            writer.add_tensor(target, values)
        else:
            writer.add_tensor(target, gguf.quantize(values, dtype), raw_dtype=dtype)


def stacked_tensors(folder):
    """A layer's experts become one tensor."""
    experts = defaultdict(dict)
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            name = name.replace(".language_model.", ".")
            if match := re.fullmatch(r"model\.(.*experts)\.(\d+)(.*)", name):
                lead = "" if "block_sparse_moe" in name else "model."
                experts[lead + match[1].replace("block_sparse_moe", "feed_forward") + match[3]][
                    int(match[2])
                ] = tensor
            else:
                yield name, tensor
    for name, each in experts.items():
        yield name, torch.stack([each[i] for i in range(len(each))])
