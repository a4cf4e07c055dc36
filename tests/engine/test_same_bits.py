"""A request's tokens and logprobs are those that it gets alone, whatever else is going on."""

import random
from dataclasses import replace

import pytest

from sapwood import SamplingParams
from sapwood.core.options import EngineOptions
from sapwood.engine.loading import load
from tests.support.fake import Driver
from tests.support.native import INSTRUCTION_SETS
from tests.support.runs import random_ids
from tests.support.tiny import save_model

PAGE_BYTES = 4096  # Of the tiny models.


@pytest.fixture(scope="module", params=["float", "quantised", "window"])
def model(request, tiny, tiny_gguf, tmp_path_factory):
    if request.param == "window":
        return save_model(tmp_path_factory.mktemp("window"), "mistral", sliding_window=50)
    return tiny if request.param == "float" else tiny_gguf


def random_job(rng):
    """Prompts share beginnings of any length, and some cross the first span of 256 keys."""
    prompt = random_ids(300, rng.randrange(2))[: rng.choice([0, 7, 40, 245, 290])]
    prompt += random_ids(rng.randint(1, 20), rng.random())
    sampling = rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
            {"temperature": 1, "n": 2},
            {"temperature": 1.4, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
        ]
    )
    return prompt, SamplingParams(
        seed=rng.randrange(1000),
        max_tokens=rng.randint(1, 70),
        logprobs=3,
        prompt_logprobs=rng.choice([None, None, 2]),
        **sampling,
    )


def results(engine):
    return [replace(output, num_cached_tokens=0) for output in engine.outputs.values()]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_same_bits(model, isa):
    def start(num_pages, **options):
        size = num_pages * PAGE_BYTES
        options = EngineOptions(
            str(model), instruction_set=isa, kv_cache_memory_bytes=size, **options
        )
        return Driver(*load(options))

    num_preemptions = num_hits = 0
    for seed in range(6):
        rng = random.Random(seed)
        jobs = [random_job(rng) for _ in range(10)]
        alone = start(30, threads=1, max_num_seqs=1, enable_prefix_caching=False)
        for job in jobs:
            alone.run(*job)

        busy = start(
            rng.choice([24, 26, 200]),
            threads=rng.randint(1, 4),
            max_num_batched_tokens=rng.choice([5, 33, 100, 512]),
        )
        for job in jobs:
            busy.add(*job, priority=rng.randrange(2))
            for _ in range(rng.choice([0, 0, 3, 20])):
                busy.step()
        busy.finish()

        assert results(busy) == results(alone)
        assert all(output.logprobs for output in results(busy))
        num_preemptions += busy.scheduler.num_preemptions
        num_hits += sum(output.num_cached_tokens > 0 for output in busy.outputs.values())
    assert num_preemptions > 0
    assert num_hits > 0
