"""The device's sampler against the CPU backend's, with every field of a spec."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from sapwood.backends.cpu import _native
from sapwood.backends.jax.sampler import Sampler
from sapwood.backends.jax.target import AXIS, Target
from sapwood.backends.sample_packing import SamplerSizes
from sapwood.core.batch import Filters, SampleSpec
from sapwood.core.options import EngineOptions

SIZE, ROWS = 333, 8


@pytest.fixture(scope="module")
def sample():
    target = Target.of(Mesh(jax.devices()[:1], (AXIS,)), EngineOptions("none", device="cpu"))
    sampler = Sampler(target, SamplerSizes(SIZE, 3 * ROWS, 3 * ROWS), ROWS)

    def sample(logits, specs):
        blocks = np.resize(logits, (3, ROWS, SIZE))
        wait, last = sampler.sample(list(blocks), specs, np.zeros(3 * ROWS, np.int32))
        results = wait()
        assert np.asarray(last)[: len(specs)].tolist() == [max(0, x.token_id) for x in results]
        return results

    return sample


def random_spec(rng, history):
    def sometimes(chance=0.3, **fields):
        return {name: x for name, x in fields.items() if rng.random() < chance}

    def offsets():
        return [(i, rng.normal(0, 2)) for i in range(rng.choice([9, SIZE]))]

    filters = sometimes(top_n_sigma=1.5, top_k=40, typical_p=0.6, top_p=0.8, min_p=0.05)
    filters |= sometimes(xtc_threshold=0.03, min_keep=4)
    fields = sometimes(allowed=rng.bytes(44), banned=[0, 3], bias=offsets(), dry=offsets())
    fields |= sometimes(filters=Filters(**filters), min_p=0.1, top_k=int(rng.choice([1, 6, 999])))
    fields |= sometimes(top_p=rng.choice([1e-30, 0.4, 0.9]), num_logprobs=int(rng.integers(21)))
    fields |= sometimes(0.1, given_token=7) | sometimes(0.7, temperature=rng.choice([0.5, 1.7]))
    if rng.random() < 0.5:
        fields |= {"history": history, "num_prompt_tokens": 5}
        fields |= sometimes(
            0.6, repetition_penalty=1.6, frequency_penalty=0.7, presence_penalty=0.5
        )
        if rng.random() < 0.3:
            fields |= {"history": [*history, 4, 4, 7], "undrafted": history}
    return SampleSpec(**fields, noise_key=int(rng.integers(2**64, dtype=np.uint64)))


def test_the_same_tokens_and_logprobs_as_the_cpu_backend(sample):
    rng, native = np.random.default_rng(0), _native.Device(_native.instruction_sets()[0], 1)
    histories = [rng.integers(0, 9, 5).tolist() for _ in range(30)]  # More than the table's rows.
    for _ in range(25):
        own = [histories[i] for i in rng.permutation(30)[: rng.integers(1, 3 * ROWS)]]
        specs = [random_spec(rng, history) for history in own]
        logits = rng.normal(3.0 * (np.arange(SIZE) < 9), 1.5, (len(own), SIZE)).astype(np.float32)
        logits[0] = (logits[0] * 2).round() / 2  # Ties.
        results = zip(own, specs, sample(logits, specs), native.sample(logits, specs), strict=True)
        for history, spec, found, (token_id, logprob, rank, top) in results:
            assert found.token_id == token_id, spec
            history.append(token_id)
            if spec.num_logprobs >= 0:
                assert (found.rank, found.logprob) == (rank, pytest.approx(logprob, abs=1e-5))
                np.testing.assert_allclose(found.top, top, atol=1e-5)


def test_a_row_with_nothing_to_choose_says_so(sample):
    logits = np.zeros((3, SIZE), np.float32)
    logits[0, 30] = np.nan
    specs = [SampleSpec(temperature=1, top_k=3, allowed=x) for x in (b"", bytes(44), b"")]
    assert [x.token_id >= 0 for x in sample(logits, specs)] == [False, False, True]
