"""Tiny models through the engine, on one device and on four. Each is compiled once."""

import random
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from sapwood import SamplingParams, StructuredOutputsParams
from sapwood.backends.jax import device
from sapwood.backends.jax.target import Target
from sapwood.engine.messages import ClearCache
from tests.support.fake import real_engine
from tests.support.families import all_families
from tests.support.runs import TOKENS, open_llm, random_ids, refusal, score
from tests.support.tiny import reference_logprobs

JAX = {"backend": "jax", "max_num_batched_tokens": 16, "max_num_seqs": 4}
# Six query heads over two KV heads leave four ranks with uneven shares.
CHANGES = {
    "qwen3": {},
    "qwen3.5-moe": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gemma4": {},
}
# Two tokens alone repeat themselves, so drafts are made, and some are right.
TWO_TOKENS = SamplingParams(max_tokens=12, logprobs=2, allowed_token_ids=[60, 51], seed=0)
SHARED = [(100, 0), (90, 9), (45, 3), (0, 5)]
JOBS = [([*TOKENS[:n], *random_ids(more, n), 60, 51, 60], TWO_TOKENS) for n, more in SHARED]

compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compilations.append(event) if "/compile/" in event else None
)


@pytest.fixture(scope="module", params=CHANGES)
def model(request, tmp_path_factory):
    family = all_families()[request.param]
    folder = family.save(tmp_path_factory.mktemp("family"), **CHANGES[request.param])
    expected = reference_logprobs(family.reference_model(folder, "eager"), TOKENS)
    native = real_engine(folder, speculative_config="off", threads=1)
    tokens = [native.run(*job).token_ids for job in JOBS]
    return SimpleNamespace(name=request.param, folder=folder, expected=expected, tokens=tokens)


@pytest.fixture(scope="module", params=[1, 4])
def engine(request, model, tmp_path_factory):
    options = JAX | {"tensor_parallel_size": request.param, "always_drafts": True}
    options |= {"speculative_config": {"method": "suffix"}}
    compilations.clear()
    engine = real_engine(model.folder, cache_storage=tmp_path_factory.mktemp("kv"), **options)
    assert compilations
    compilations.clear()
    yield engine
    engine.core.close(flushes=False)


@pytest.mark.sweep(2)
def test_logprobs_equal_transformers(model, engine):
    output = engine.run(TOKENS, SamplingParams(max_tokens=0, prompt_logprobs=5), cache_salt="own")
    for row, scored in zip(model.expected[:-1], output.prompt_logprobs, strict=True):
        ids, found = zip((scored.token_id, scored.logprob), *scored.top, strict=True)
        np.testing.assert_allclose(found, row[list(ids)], atol=2e-4)


@pytest.mark.sweep(2)
def test_hits_drafts_preemption_and_storage_change_nothing_and_compile_nothing(model, engine):
    rng, cache = random.Random(0), engine.scheduler.cache
    for _ in range(2):
        sequences = []
        for job in JOBS * 2:
            sequences.append(engine.add(*job))
            for _ in range(rng.choice([0, 3, 12])):
                engine.step()
            engine.core._collect()  # The scheduler never readmits a request that is in flight.
            engine.exchange()
            if engine.scheduler.running and rng.random() < 0.4:
                engine.scheduler.preempt(rng.choice(engine.scheduler.running))
        engine.finish()
        outputs = [engine.outputs[x] for x in sequences]
        assert [x.token_ids for x in outputs] == model.tokens * 2  # The CPU backend's.
        assert [x.logprobs for x in outputs[:4]] == [x.logprobs for x in outputs[4:]]
        assert any(x.num_cached_tokens for x in outputs)
        assert engine.core.handle(ClearCache()) and not cache.usage
    assert any(x.admission.num_restored for x in sequences)
    assert engine.core.draft_policy.num_accepted and engine.scheduler.num_preemptions
    assert compilations == []


@pytest.mark.sweep(2)
def test_a_step_writes_the_cache_in_place(engine):
    executor = engine.core.executor

    def addresses():
        return [x.data.unsafe_buffer_pointer() for x in executor._pool.addressable_shards]

    before, own = addresses(), executor._pool.sharding.shard_shape(executor._pool.shape)
    engine.run(random_ids(20, 7), 3)
    assert addresses() == before
    rank_bytes = executor._pool.nbytes // len(before)
    for step in executor.steps.values():
        memory = step.memory_analysis()
        assert memory.alias_size_in_bytes == rank_bytes > 4 * memory.temp_size_in_bytes
        makers = re.findall(rf"= \w+\[{','.join(map(str, own))}\]\S* ([\w-]+)\(", step.as_text())
        assert "scatter" in makers or "dynamic-update-slice" in makers
        assert "copy" not in makers


def test_a_gguf_file_in_bfloat16_obeys_a_schema(tiny_gguf, cache_home, monkeypatch):
    """With two buckets, and with a cache that is sized from a device's memory, as a TPU's is."""
    memory = {"bytes_limit": 20 << 20, "bytes_in_use": 2 << 20}
    monkeypatch.setattr(Target, "memory", lambda _: memory)
    options = JAX | {"dtype": "bfloat16", "max_num_batched_tokens": 32}
    with open_llm(tiny_gguf) as llm:
        expected = score(llm, TOKENS, 0)
    schema = StructuredOutputsParams(json={"enum": [{"tree": "oak"}, {"tree": "elm"}]})
    with open_llm(tiny_gguf, **options, kv_cache_memory_bytes=None) as llm:
        found = score(llm, TOKENS, 0)
        [output] = llm.generate("a", SamplingParams(max_tokens=40, structured_outputs=schema))
    pairs = zip(TOKENS[1:], found, expected, strict=True)
    assert sum(abs(x[i].logprob - y[i].logprob) for i, x, y in pairs) < 0.06 * len(found)
    assert re.fullmatch(r'\{\s*"tree":\s*"(oak|elm)"\s*\}', output.outputs[0].text)
    assert len(list(cache_home.glob("sapwood/jax/jit__step-*"))) >= 2
    memory["bytes_in_use"] = 19 << 20
    assert "too large for the TPU" in refusal(tiny_gguf, **options, kv_cache_memory_bytes=None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True}, "LoRA adapters"),
        ({"dtype": "half"}, "--dtype float16"),
        ({"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8"),
        ({"deterministic": True}, "--deterministic"),
        ({"tensor_parallel_size": 5}, "sees 4 cpu devices, and 5"),
        (
            {"device": "tpu", "engine_isolation": "thread"},
            'needs libtpu: run `pip install ".[tpu]"',
        ),
    ],
)
def test_refusals(tiny, options, cause, monkeypatch):
    monkeypatch.setattr(device, "find_spec", lambda _: None)
    assert cause in refusal(tiny, **JAX | options)


def test_it_needs_no_pytorch():
    code = "import sys, sapwood.backends.jax.device; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
