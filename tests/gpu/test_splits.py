"""Triton's kernels on a part of a model: some of its experts, or what the CPU leaves to a card."""

import os
from contextlib import closing

import numpy as np
import pytest

from benchmarks.synthetic import make_model
from sapwood.backends.choice import Backend
from sapwood.backends.gpu import executor
from sapwood.backends.gpu.first_start import self_check
from sapwood.backends.sharding import Shards
from sapwood.backends.stages import pipeline_stages
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.ops.experts import Experts
from sapwood.core.options import EngineOptions
from tests.support.device import DEVICE, HAS_GPU
from tests.support.graphs import Stack, shared_and_routed_experts

CONFIG = {"model_type": "qwen3_moe", "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
CONFIG |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIG |= {"max_position_embeddings": 64}
SMALL = {"device": DEVICE.type, "dtype": "float32", "kv_cache_memory_bytes": "1M"}
SMALL |= {"max_num_seqs": 1, "max_num_batched_tokens": 7}


def logits(model, **options):
    steps = Chunk([7, 8, 9, 3], 0, [0], [SampleSpec()] * 4), Chunk([5], 4, [0], [SampleSpec()])
    with closing(Backend(EngineOptions("random", **SMALL, **options)).open(model, None)) as opened:
        assert not getattr(opened, "_card", opened).self_check.failures
        return np.concatenate([opened.logits([x]) for x in steps])


def test_a_rank_computes_only_its_own_experts(monkeypatch):
    def holding(held, **options):
        def plan(graph, *_):
            return [Shards(experts=dict.fromkeys(graph.of_type(Experts), held))]

        monkeypatch.setattr(executor, "plan_shards", plan)
        return logits(Stack([shared_and_routed_experts]), enforce_eager=True, **options)

    parts = [holding(x, backend="torch") for x in (range(1), range(1, 3), range(3, 4))]
    shared, whole = sum(parts), holding(range(4), backend="torch")
    halves = sum(holding(x, backend="torch") for x in (range(2), range(2, 4)))
    # The logits are linear in the experts' sum, and each part also has the rest of the model once.
    np.testing.assert_allclose(shared - halves, halves - whole, atol=1e-4)
    assert np.abs(parts[1] - whole).max() > 1e-3

    monkeypatch.setattr(self_check, "CHECKED_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(self_check.SelfCheck, "_save", lambda *_, **__: None)
    np.testing.assert_allclose(holding(range(1, 3), backend="triton"), parts[1], atol=1e-4)


@pytest.mark.skipif(not (HAS_GPU or os.environ.get("SAPWOOD_TEST_SPLITS")), reason="is slow")
def test_each_stage_passes_a_first_start_by_itself(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", (DEVICE.type,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for stage in pipeline_stages(make_model(CONFIG), 2):
        options = EngineOptions("random", backend="triton", deterministic=True, **SMALL)
        with closing(executor.GpuExecutor(stage, options)) as opened:
            opened.allocate(opened.measure_capacity())
            assert opened.self_check.is_on and not opened.self_check.failures


@pytest.mark.parametrize(
    "flags", [{"cpu_moe": True}, {"n_gpu_layers": 2}], ids=["experts", "layers"]
)
def test_the_cpu_and_a_card_agree_with_plain_steps(flags):
    pytest.importorskip("sapwood.backends.cpu._native")
    expected = logits(make_model(CONFIG), backend="torch", enforce_eager=True)
    got = logits(make_model(CONFIG), backend="triton", **flags)
    np.testing.assert_allclose(got, expected, atol=0.03)  # A CPU may round activations to BF16.
