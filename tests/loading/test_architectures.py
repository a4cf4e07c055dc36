"""Tiny random models of each architecture against transformers, from safetensors and from GGUF."""

import json

import numpy as np
import pytest
import torch

from benchmarks.convert import convert
from tests.support.runs import edited_copy, logprob_errors, open_llm, random_ids, score
from tests.support.tiny import reference_logprobs, reference_model, save_model


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 128}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
CASES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("llama", LLAMA3),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", factor=8.0, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {}),
    # As Qwen3-0.6B: tied, with heads that are not the hidden size over their number.
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
}
SAFETENSORS_CASES = {
    "odd-sizes": ("llama", {"hidden_size": 60, "intermediate_size": 77}),
    "yarn-tuned": (
        "llama",
        rope(
            "yarn", factor=8.0, beta_fast=8, truncate=False, mscale=2, mscale_all_dim=1, **ORIGINAL
        ),
    ),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    ),
    "bf16-shards": ("qwen3", {"dtype": torch.bfloat16, "max_shard_size": "100KB"}),
    "f16": ("mistral", {"dtype": torch.float16, "sliding_window": None}),
}
TOKENS = random_ids(300)


def errors(model, reference):
    with open_llm(model) as llm:
        return logprob_errors(score(llm, TOKENS), reference_logprobs(reference, TOKENS))


def assert_matches(model, reference):
    # A key on a rounding boundary may go either way, which moves a few logprobs further.
    found = errors(model, reference)
    assert found.mean() < 1.5e-4
    assert found.max() < 5e-3


@pytest.mark.parametrize("name", CASES | SAFETENSORS_CASES)
def test_safetensors(name, tmp_path):
    model_type, overrides = (CASES | SAFETENSORS_CASES)[name]
    save_model(tmp_path, model_type, **overrides)
    assert_matches(tmp_path, reference_model(tmp_path))


@pytest.mark.parametrize("name", CASES)
def test_gguf(name, tmp_path):
    model_type, overrides = CASES[name]
    reference = reference_model(save_model(tmp_path, model_type, **overrides))

    def add_divisors(writer):
        plain = 5000.0 ** -(np.arange(0, 16, 2) / 16)
        scaled = reference.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))

    edit = add_divisors if name == "llama-3" else None
    assert_matches(convert(tmp_path, tmp_path / "model.gguf", "F32", edit=edit), reference)


def test_quantised_gguf_stays_close(tiny, tiny_gguf):
    # Sharp random weights magnify rounding. Rows in the wrong order give an error of over 1.
    assert errors(tiny_gguf, reference_model(tiny)).mean() < 0.1


def test_rope_settings_as_older_configs_write_them(tmp_path):
    new = save_model(tmp_path / "new", "llama", **LLAMA3)
    scaling = json.loads((new / "config.json").read_text())["rope_parameters"]
    old = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    scaling["type"] = scaling.pop("rope_type")
    edited = edited_copy(new, tmp_path / "old", rope_parameters=None, **old)
    assert_matches(edited, reference_model(new))


def test_safetensors_and_gguf_give_the_same_bits(tiny, tmp_path):
    file = convert(tiny, tmp_path / "m.gguf", "F32")
    with open_llm(tiny) as a, open_llm(file, tokenizer=tiny) as b:
        assert score(a, TOKENS) == score(b, TOKENS)
