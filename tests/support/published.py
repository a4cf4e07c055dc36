"""Tiny random models in the layouts that their makers publish, where transformers saves another."""

import copy
import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.tiny import SHAPE, randomize, save_tokenizer

VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
# Keys of Qwen's own configs that transformers does not write.
QWEN_KEYS = {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}
QWEN_KEYS |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN_KEYS |= {"mamba_ssm_dtype": "float32"}


def save_published_qwen3_5(folder, text_type, **overrides):
    """With a vision tower, a layer for multi-token prediction, and stacked experts."""
    torch.manual_seed(0)
    text = copy.deepcopy(SHAPE | overrides)
    ties, width = text.get("tie_word_embeddings", False), text["hidden_size"]
    config = transformers.AutoConfig.for_model(
        text_type.removesuffix("_text"),
        text_config=text,
        vision_config=VISION | {"out_hidden_size": width, "num_position_embeddings": 16},
        tie_word_embeddings=ties,
    )
    randomize(model := transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tensors = {name: x.detach().clone() for name, x in model.named_parameters()}
    last = f"model.language_model.layers.{text['num_hidden_layers'] - 1}."
    mtp = {
        k.replace(last, "layers.0."): torch.randn_like(x) for k, x in tensors.items() if last in k
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"{norm}.weight"] = torch.randn(width)
    mtp["fc.weight"] = torch.randn(width, 2 * width)
    save_file(tensors | {f"mtp.{k}": x for k, x in mtp.items()}, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    saved["text_config"] |= QWEN_KEYS
    saved["text_config"]["rope_parameters"]["mrope_interleaved"] = True
    (folder / "config.json").write_text(json.dumps(saved))
    return save_tokenizer(folder)
