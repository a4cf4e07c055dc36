"""The GPU backend, in plain PyTorch, against `gguf`, transformers and the CPU backend."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from benchmarks.synthetic import BLOCKS, random_quantized
from sapwood import SamplingParams
from sapwood.backends.gpu.matrices import matrix
from sapwood.backends.gpu.matrices.formats import PANEL_ROWS
from sapwood.core.batch import Chunk, SampleSpec
from tests.support.gguf_writer import convert
from tests.support.runs import logprob_errors, open_llm, random_ids, score
from tests.support.tiny import reference_logprobs, reference_model, save_model

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()[:1000]


def own_logprobs(llm, token_ids):
    tables = score(llm, token_ids, top=0)
    return np.array([table[x].logprob for table, x in zip(tables, token_ids[1:], strict=True)])


@pytest.mark.parametrize("kind", BLOCKS)
def test_repacking_is_lossless_and_keeps_the_size(kind, monkeypatch):
    monkeypatch.setattr(matrix, "PIECE_WEIGHTS", 5000)
    stored = random_quantized(np.random.default_rng(0), kind, 40, 768)
    expected = gguf.dequantize(stored.data, gguf.GGMLQuantizationType[kind])
    parts = [stored.part(rows, range(256, 768)) for rows in (range(7), range(7, 40))]
    loaded = matrix.Matrix.load(parts, torch.float32, torch.device("cpu"))
    np.testing.assert_array_equal(loaded.expanded(torch.float32), expected[:, 256:])
    np.testing.assert_array_equal(loaded.rows(torch.tensor([9, 2])), expected[[9, 2], 256:])
    row_bytes = loaded.planes["words"][0].nbytes / PANEL_ROWS
    assert row_bytes <= (1.08 if kind[0] in "IT" else 1.04) * parts[0].data.shape[1]


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("model_type", "overrides", "size"),
    [
        ("llama", {"rope_parameters": YARN}, 1),
        ("mistral", {"sliding_window": 40, "dtype": torch.bfloat16}, 1),
        ("qwen2", {}, 1),
        ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}, 1),
        # More ranks than KV heads, and biases on sums that each rank has only a part of.
        ("llama", {"attention_bias": True, "mlp_bias": True}, 3),
    ],
)
@pytest.mark.sweep(2)
def test_architectures_match_transformers(tmp_path, model_type, overrides, size):
    ids = random_ids(150)
    expected = reference_logprobs(
        reference_model(save_model(tmp_path, model_type, **overrides), "eager"), ids
    )
    with open_llm(tmp_path, backend="torch", tensor_parallel_size=size) as llm:
        assert logprob_errors(score(llm, ids), expected).max() < 2e-4


def test_a_real_models_logprobs_agree_with_the_cpu_backend(smollm):
    with open_llm(smollm) as native, open_llm(smollm, backend="torch") as llm:
        ids = native.get_tokenizer().encode(TEXT)[:100]
        assert np.abs(own_logprobs(llm, ids) - own_logprobs(native, ids)).mean() < 0.005


def test_quantised_logprobs_agree_with_the_cpu_backend_on_one_rank_and_on_two(tmp_path):
    model = convert(save_model(tmp_path, "llama", head_dim=32), tmp_path / "m.gguf", "Q5_0")
    with open_llm(model) as llm:
        expected = own_logprobs(llm, ids := llm.get_tokenizer().encode(TEXT)[:200])
    with open_llm(model, backend="torch") as llm:
        one, whole_bytes = own_logprobs(llm, ids), llm._engine.core.executor.weights.num_bytes
    with open_llm(model, backend="torch", tensor_parallel_size=2) as llm:
        two, shard_bytes = own_logprobs(llm, ids), llm._engine.core.executor.shard_bytes
    assert np.abs(one - expected).mean() < 0.05  # Only the CPU rounds activations to 8 bits.
    assert np.abs(two - one).max() < 1e-3
    assert whole_bytes <= sum(shard_bytes) < 1.1 * whole_bytes  # Rows are padded to whole panels.
    assert max(shard_bytes) < 0.65 * whole_bytes


def test_every_sampling_field_gives_the_cpu_backends_tokens(tiny):
    two_letters = {"allowed_token_ids": [60, 51, 2], "temperature": 2}  # Z, Q and the end token.
    fields = [
        {"temperature": 0},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "n": 2},
        {"repetition_penalty": 0.5, "presence_penalty": 1, "frequency_penalty": 0.7},
        {"logit_bias": {9: 4, 2: 5}, "min_tokens": 6},
        {"bad_words": ["ZZQ", "QQ"], "ignore_eos": True, **two_letters},
        {"stop": "QZQ", "min_tokens": 2, "ignore_eos": True, **two_letters},
    ]
    params = [SamplingParams(seed=5, max_tokens=24, **each) for each in fields]
    prompts = [random_ids(20 + i) for i in range(len(params))]
    with (
        open_llm(tiny) as native,
        open_llm(tiny, backend="torch", kv_cache_memory_bytes="48K") as other,
    ):
        expected, got = (llm.generate(prompts, params) for llm in (native, other))
        assert other._engine.core.scheduler.num_preemptions > 0
    assert [x.outputs for x in got] == [x.outputs for x in expected]


def test_a_trial_step_may_be_longer_than_the_table_of_positions(tmp_path):
    with open_llm(save_model(tmp_path, "gpt2", max_position_embeddings=32), backend="torch") as llm:
        chunk = Chunk([0] * 40, 0, [0, 0, 0], [SampleSpec()])
        assert np.isfinite(llm._engine.core.executor.logits([chunk])).all()
