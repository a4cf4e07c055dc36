"""Cutting a model into stages, and keeping a step in each."""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu.models import LLAMA_8B
from benchmarks.synthetic import make_model
from sapwood import LoadError
from sapwood.backends.choice import resolve
from sapwood.backends.gpu.executor import GpuExecutor
from sapwood.backends.stages import Layers, cut_stages, pipeline_stages
from sapwood.cache.stores.memory import MemoryStore
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.ops import trace
from sapwood.core.options import EngineOptions
from sapwood.core.state import Paged, StateLayout
from sapwood.engine.speculation.policy import DraftLengthPolicy
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.models.registry import build_model
from tests.engine.test_state_groups import BOTH, Guesser, fail_at_times, random_request, start
from tests.support.fake import continuation, draft_always, fake_engine
from tests.support.families import all_families
from tests.support.graphs import open_executor
from tests.support.runs import TOKENS

FAMILIES = all_families()
# Between them: recurrent state, MLA, shared caches and selections, several streams, hashed routers.
USUAL = ["nemotron-h-moe", "kimi-linear", "gemma4", "glm-moe-dsa", "deepseek-v4"]
SMALL = {"device": "cpu", "backend": "torch", "threads": 1, "kv_cache_memory_bytes": "8M"}


def two_steps(layout):
    """A prompt beside a shorter one, and then its next token."""
    size, count = layout.state_pages, 1 + len(layout.windows)
    states = [list(range(8 * count + i * size, 8 * count + (i + 1) * size)) for i in range(3)]

    def chunk(start, end, pages, state_in, state_out):
        full, *windows = ([8 * group + x for x in pages] for group in range(count))
        samples = [SampleSpec()] * min(3, end - start)
        made = Chunk(TOKENS[start:end], start, full, samples, window_page_ids=windows)
        return replace(made, state_in=state_in, state_out=[(end, state_out)] * bool(size))

    first = [chunk(0, 70, range(5), [], states[0]), chunk(0, 5, [5], [], states[1])]
    return [first, [chunk(70, 71, range(5), states[0], states[2])]]


def logits_through(models, **options):
    options = resolve(EngineOptions("none", **SMALL, **options))
    executors = [GpuExecutor(x, options, True) for x in models]
    layout = max((x.state_layout for x in executors), key=lambda x: x.state_pages)
    num_pages, results = 8 * (1 + len(layout.windows)) + 3 * layout.state_pages, []
    for executor in executors:
        executor.allocate(num_pages, replace(executor.wanted_limits, layout=layout))
    for batch in two_steps(layout):
        rows = None
        for executor in executors:
            executor.run_forward(executor.pack(batch), received=rows)
            if (rows := executor.last_hidden_states) is not None:
                rows = rows.to(executor.weights.dtype).float()  # As they go between ranks.
        results.append(executors[-1].read_logits())
    return np.concatenate(results), layout


@pytest.mark.parametrize("name", FAMILIES if os.environ.get("SAPWOOD_TEST_SPLITS") else USUAL)
def test_a_family_is_the_same_however_it_is_cut(name, tmp_path):
    model = build_model(open_checkpoint(EngineOptions(str(FAMILIES[name].save(tmp_path))))[1])
    layers = Layers(trace(model))
    assert layers.count == len(model.layers)
    stages = cut_stages(model, layers, list(layers.cuts))
    whole, whole_layout = logits_through([model], dtype="bfloat16")
    staged, layout = logits_through(stages, dtype="bfloat16")
    assert np.isfinite(whole).all()
    assert len(stages) > 1 or name == "qwen4-exp"  # No cut comes before its layer of n-grams.
    np.testing.assert_array_equal(staged, whole)
    assert layout.state_pages <= 4 * whole_layout.state_pages

    # The first layers on the CPU's kernels, and the later ones' experts too.
    split = open_executor(model, **SMALL, n_gpu_layers=layers.count, cpu_moe=True)
    got = np.concatenate([split.logits(x) for x in two_steps(split.state_layout)])
    native = open_executor(model)  # Like the split, it rounds the first layer's keys to FP16.
    expected = np.concatenate([native.logits(x) for x in two_steps(native.state_layout)])
    errors = [np.abs(got - x).max() for x in (expected, logits_through([model])[0])]
    assert min(errors) < 0.05


def test_stages_read_about_as_much_as_each_other():
    model = make_model(LLAMA_8B)
    stages = pipeline_stages(model, 4)
    assert [len(x.layers) for x in stages] == [9, 8, 9, 6]  # The head is as large as 2.4 layers.
    assert sum(x.weight_bytes for x in stages) == 2 * 8_030_261_248
    assert [x.output_width for x in stages] == [2 * 4096] * 3 + [0]
    with pytest.raises(LoadError, match="33 cannot split 32 layers; the most that works is 32"):
        pipeline_stages(model, 33)


def test_each_stage_has_a_like_share_of_every_window_group():
    config = LLAMA_8B | {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 64}
    config |= {"num_hidden_layers": 48, "vocab_size": 100, "rope_scaling": None}
    for stage in pipeline_stages(make_model(config), 4):
        counts = Counter(stage.groups.group(x) for x in stage.graph.nodes if isinstance(x, Paged))
        assert counts == dict.fromkeys(range(6), 2)


def in_flight_at_each_launch(engine):
    counts, forward = [], engine.core.executor.forward
    engine.core.executor.forward = lambda x: counts.append(len(engine.core._pending)) or forward(x)
    engine.finish()
    return counts


def test_streams_and_a_long_prompt_keep_every_stage_busy():
    engine = fake_engine(400, 16, True, pipeline_parallel_size=4)
    for token in range(12):
        engine.add([token], 20)
    assert in_flight_at_each_launch(engine)[4:] == [3] * (4 * 19 - 3)
    assert engine.core.executor.batches[1:] == [[1] * 3] * 4 * 19

    engine.add(list(range(100, 228)), 1)
    assert in_flight_at_each_launch(engine) == [0, 1, 2, 3, 3, 3, 3, 3]


def test_a_burst_of_prompts_is_spread_over_the_stages():
    engine = fake_engine(400, 2048, True, pipeline_parallel_size=4)
    engine.core.token_budget.budget = lambda *_, **__: 2048
    for token in range(20):
        engine.add([token] * 50, 1)
    engine.finish()
    assert [sum(x) for x in engine.core.executor.batches[:4]] == [200] * 4


@pytest.mark.parametrize("layout", [StateLayout(), BOTH], ids=["full", "hybrid"])
def test_pages_balance_and_answers_hold_in_a_pipeline(layout):
    seen = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        budget, store = rng.choice([3, 9, 30]), MemoryStore(1 << 20) if seed % 4 == 0 else None
        least = start(BOTH, 400, budget, True).scheduler.cache.sizes.sequence_pages(64)
        num_pages = (least if layout.state_pages else 16) + rng.choice([0, 3, 10, 200])
        engine = start(layout, num_pages, budget, True, store, pipeline_parallel_size=2 + seed % 4)
        executor, run = engine.core.executor, engine.core.executor.run
        executor.run = lambda batch, run=run: (
            seen.update(x for chunk in batch for x in chunk.token_ids if x < 0) or run(batch)
        )
        fail_at_times(executor, rng)
        policy = DraftLengthPolicy(Guesser(rng), engine.scheduler.cache, 6, budget)
        if seed % 3:
            draft_always(policy)
            engine.core.draft_policy = policy
        for _ in range(10):
            random_request(engine, rng)
            for _ in range(rng.choice([0, 1, 4, 20])):
                engine.step()
            if rng.random() < 0.2:
                engine.abort(rng.choice(list(engine.outputs)))
            if engine.scheduler.running and rng.random() < 0.3:
                engine.scheduler.preempt(rng.choice(engine.scheduler.running))
        engine.finish()

        assert engine.scheduler.cache.num_available == num_pages
        for sequence, output in engine.outputs.items():
            prompt = sequence.prompt.token_ids
            assert output.finish_reason not in ("error", None)
            assert output.token_ids == continuation(prompt, len(output.token_ids))
            if output.finish_reason != "abort" and sequence.spec.scores_prompt:
                assert [x.token_id for x in output.prompt_logprobs] == prompt[1:]
            seen.update(hits=output.num_cached_tokens)
        engine.core.close(flushes=False)
        seen.update(preemptions=engine.scheduler.num_preemptions, accepted=policy.num_accepted)
    assert set(+seen) == {"hits", "preemptions", "accepted"}  # And never a placeholder.
