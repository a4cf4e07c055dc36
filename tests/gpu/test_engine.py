"""Tiny random models through the whole engine: padded as for graphs, with planning overlapped."""

import os
import random
import sys
from contextlib import closing

import pytest
import torch

from benchmarks import synthetic
from benchmarks.synthetic import make_engine
from sapwood import SamplingParams
from sapwood.backends import rank_hosts
from tests.support.device import DEVICE, HAS_GPU
from tests.support.fake import Driver
from tests.support.jobs import random_job, results
from tests.support.runs import random_ids
from tests.support.strict_device import strict_device

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "use_sliding_window": True,
    "sliding_window": 10,
    "max_window_layers": 1,
}
# The interpreter takes its time over each tile of a product.
NARROW = CONFIG | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
SHALLOW = CONFIG | {"num_hidden_layers": 1, "intermediate_size": 256, "head_dim": 32}
SHARED = random_ids(18)
JOBS = [
    (SHARED, {"temperature": 0, "max_tokens": 5, "repetition_penalty": 1.5}),
    ([*SHARED, 5, 6], {"temperature": 1, "top_p": 0.8, "top_k": 40, "max_tokens": 4}),
    ([7, 8, 9], {"temperature": 1, "max_tokens": 5, "prompt_logprobs": 1, "logit_bias": {4: 3}}),
]


def start(quantized=False, config=CONFIG, **options):
    fixed = {"device": DEVICE.type, "kv_cache_memory_bytes": "8M", "max_num_seqs": 4}
    return Driver(*make_engine(config, quantized, **fixed | options))


def run(engine, *, together=True):
    with closing(engine.core.executor):
        for prompt, params in JOBS:
            engine.add(prompt, SamplingParams(seed=1, logprobs=1, **params))
            if not together:
                engine.finish()
        engine.finish()
    return results(engine)


def assert_alike(got, expected):
    assert [x.token_ids for x in got] == [x.token_ids for x in expected]
    assert [len(x.token_ids) for x in got] == [params["max_tokens"] for _, params in JOBS]
    for ours, plain in zip(got, expected, strict=True):
        pairs = zip(
            *([*(x.prompt_logprobs or ()), *x.logprobs] for x in (ours, plain)), strict=True
        )
        assert all(abs(a.logprob - b.logprob) < 1e-4 for a, b in pairs)


@pytest.mark.parametrize("quantized", [False, True], ids=["dense", "q4_k_m"])
@pytest.mark.sweep(2)
def test_triton_under_graphs_agrees_with_plain_eager_steps(quantized):
    config = SHALLOW if quantized else CONFIG
    plain = start(quantized, config, backend="torch", dtype="float32", enforce_eager=True)
    plain.core.executor.runs_ahead = False
    expected = run(plain, together=False)
    engine, padded = start(quantized, config, backend="triton", dtype="float32"), []
    run_forward = engine.core.executor.run_forward

    def noted(packed):
        padded.append(packed.sections.words[: packed.graph_size].tolist())
        run_forward(packed)

    engine.core.executor.run_forward = noted
    assert_alike(run(engine), expected)
    assert [-1, -2, -3, 0] in padded  # Three placeholders, in a graph of four rows.


def test_deterministic_gives_the_same_bits_in_any_batch_and_in_a_pipeline(monkeypatch):
    options = {"backend": "triton", "dtype": "float16", "deterministic": True, "config": NARROW}
    alone = start(enable_prefix_caching=False, enforce_eager=True, **options)
    expected = run(alone, together=False)
    if torch.cuda.device_count() != 1:
        # The ranks need the same changes to Triton's interpreter that this process has.
        code = "import runpy, tests.support.device; runpy.run_module('{}', run_name='__main__')"
        monkeypatch.setattr(
            rank_hosts, "module_command", lambda x: [sys.executable, "-c", code.format(x)]
        )
        stages = start(max_num_batched_tokens=11, pipeline_parallel_size=2, **options)
        assert run(stages) == expected
    if not HAS_GPU:
        strict_device(monkeypatch, piecewise_rows=8)
    assert run(start(max_num_batched_tokens=11, **options)) == expected


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_deterministic_under_load_on_a_gpu():
    options = {"backend": "triton", "deterministic": True, "device": "cuda", "max_num_seqs": 16}
    config = CONFIG | {"max_position_embeddings": 512, "sliding_window": 100}
    alone, busy = (
        Driver(*make_engine(config, kv_cache_memory_bytes="2M", **options)) for _ in "ab"
    )
    rng = random.Random(0)
    for job in [random_job(rng) for _ in range(40)]:
        alone.run(*job, cache_salt=str(rng.random()))
        busy.add(*job)
    busy.finish()
    assert results(busy) == results(alone)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_launching_never_waits_for_the_gpu():
    engine = start(backend="triton")
    torch.cuda.set_sync_debug_mode("error")  # It lets an event be waited for.
    try:
        assert [output.error for output in run(engine)] == [None] * len(JOBS)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(
    torch.cuda.device_count() < 2 and (HAS_GPU or not os.environ.get("SAPWOOD_TEST_SPLITS")),
    reason="needs two GPUs",
)
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensors", "experts"])
def test_two_ranks_agree_with_one(by_expert):
    experts = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
    config = CONFIG | experts | {"moe_intermediate_size": 256} if by_expert else CONFIG
    options = {"backend": "triton" if HAS_GPU else "torch", "dtype": "float32"}
    ranks = start(True, config, tensor_parallel_size=2, enable_expert_parallel=by_expert, **options)
    assert_alike(run(ranks), run(start(True, config, **options)))


def test_a_model_of_mixed_types_under_graphs_agrees_with_plain_eager_steps(monkeypatch):
    """The second layer's gates and ups differ in type."""

    def choose_type(name):
        if ".experts." not in name:
            return "IQ4_NL"
        return "NVFP4" if "down" in name or (".1.mlp" in name and "up" in name) else "Q5_0"

    def logprobs(**options):
        engine = start(True, config, dtype="float32", max_num_seqs=1, **options)
        with closing(engine.core.executor):
            engine.add([7, 8], SamplingParams(temperature=0, max_tokens=2, logprobs=0))
            engine.finish()
        return torch.tensor([x.logprob for x in results(engine)[0].logprobs])

    config = NARROW | {"model_type": "qwen3_moe", "use_sliding_window": False, "vocab_size": 64}
    config |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    monkeypatch.setattr(synthetic, "q4_k_m_type", choose_type)
    expected = logprobs(backend="torch", enforce_eager=True)
    if not HAS_GPU:
        strict_device(monkeypatch)
    torch.testing.assert_close(logprobs(backend="triton"), expected, rtol=0, atol=1e-4)
