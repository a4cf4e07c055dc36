"""A request's tokens and logprobs are those that it gets alone, whatever else is going on."""

import random

import pytest

from sapwood.core.options import EngineOptions
from sapwood.engine.startup.loading import load
from tests.support.fake import Driver
from tests.support.jobs import random_job, results
from tests.support.native import INSTRUCTION_SETS
from tests.support.tiny import save_model


@pytest.fixture(scope="module", params=["float", "quantised", "window"])
def model(request, tiny, tiny_gguf, tmp_path_factory):
    if request.param == "window":
        return save_model(tmp_path_factory.mktemp("window"), "mistral", sliding_window=50)
    return tiny if request.param == "float" else tiny_gguf


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.sweep(5)
def test_same_bits(model, isa):
    def start(num_pages, **options):
        options = EngineOptions(
            str(model),
            device="cpu",
            instruction_set=isa,
            max_total_tokens=num_pages * 16,
            **options,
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
