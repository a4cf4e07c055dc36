"""The sampler against plain, sorting definitions of each field."""

from array import array

import numpy as np
import pytest

from sapwood.backends.cpu import _native
from sapwood.core.batch import SampledToken, SampleSpec


@pytest.fixture
def sample(isa):
    device = _native.Device(isa, 2)

    def run(logits, *samples):
        rows = np.tile(np.asarray(logits, np.float32), (len(samples), 1))
        return [SampledToken(*row) for row in device.sample(rows, samples)]

    return run


def tokens(sample, logits, keys, **fields):
    return np.array(
        [x.token_id for x in sample(logits, *(SampleSpec(noise_key=k, **fields) for k in keys))]
    )


def distribution(logits, temperature, min_p=0, top_k=0, top_p=1):
    p = np.exp((logits - logits.max()) / temperature)
    p[p < min_p] = 0
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 2, "top_k": 5},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2, "min_p": 0.05, "top_k": 12, "top_p": 0.8},
        {"temperature": 1, "top_p": 1e-30},
    ],
    ids=str,
)
@pytest.mark.sweep(5)
def test_tokens_follow_the_distribution(sample, rng, fields):
    logits, count = 1.5 * rng.standard_normal(45), 20_000
    keys = rng.integers(0, 2**64, count, np.uint64).tolist()
    counts = np.bincount(tokens(sample, logits, keys, **fields), minlength=45)
    expected = count * distribution(logits, **fields)
    assert np.all(counts[expected == 0] == 0)
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1)


def test_a_long_tail_gets_its_share(sample, rng):
    logits = np.zeros(20_000)
    logits[77] = np.log(len(logits) - 1)
    sampled = tokens(sample, logits, rng.integers(0, 2**63, 600).tolist(), temperature=1)
    assert 0.42 < np.mean(sampled == 77) < 0.58
    assert 9000 < sampled[sampled != 77].mean() < 11_000


def test_noise_belongs_to_a_token_so_a_filter_only_removes_rivals(sample, rng):
    logits, keys = rng.standard_normal(1000), rng.integers(0, 2**63, 200).tolist()
    free = tokens(sample, logits, keys, temperature=1)
    kept = distribution(logits, 1, top_p=0.5) > 0
    nucleus = tokens(sample, logits, keys, temperature=1, top_p=0.5)
    masked = tokens(sample, logits, keys, temperature=1, banned=np.flatnonzero(~kept).tolist())
    np.testing.assert_array_equal(nucleus, masked)
    np.testing.assert_array_equal(nucleus[kept[free]], free[kept[free]])


def test_greedy_takes_the_lowest_id_of_a_tie(sample):
    assert sample([0] * 40 + [3, 1, 3], SampleSpec())[0].token_id == 40
    assert sample([-1, 0, 0], SampleSpec())[0].token_id == 1


def test_masks_bias_and_penalties(sample, rng):
    for _ in range(200):
        logits = rng.standard_normal(21)
        history, banned = rng.integers(0, 21, 12), rng.integers(0, 21, 2)
        allowed = rng.random(21) < 0.8
        repetition, presence, frequency = rng.uniform([0.5, -1, -1], [2, 1, 1])
        sample_spec = SampleSpec(
            allowed=np.packbits(allowed, bitorder="little").tobytes(),
            banned=banned.tolist(),
            bias=[(3, 1.5), (20, -0.5)],
            history=history.tolist(),
            num_prompt_tokens=5,
            repetition_penalty=repetition,
            presence_penalty=presence,
            frequency_penalty=frequency,
        )
        x = logits.copy()
        x[[3, 20]] += 1.5, -0.5
        x[history] = np.where(x[history] > 0, x[history] / repetition, x[history] * repetition)
        counts = np.bincount(history[5:], minlength=21)
        x -= frequency * counts + presence * (counts > 0)
        x[~allowed] = x[banned] = -np.inf
        assert [
            sampled.token_id for sampled in sample(logits, sample_spec, sample_spec, sample_spec)
        ] == [x.argmax()] * 3


@pytest.mark.parametrize("size", [3, 1001, 151_936])
def test_logprobs_are_of_the_raw_logits(sample, rng, size):
    logits = (4 * rng.standard_normal(size)).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(float))
    order = np.argsort(-logits, kind="stable").tolist()
    forced, given = sample(
        logits,
        SampleSpec(num_logprobs=20, temperature=0.3, bias=[(2, 100.0)]),
        SampleSpec(num_logprobs=0, given_token=1),
    )
    assert [token for token, _ in forced.top] == order[:20]
    np.testing.assert_allclose([x for _, x in forced.top], expected[order[:20]], atol=1e-5)
    for sampled, token in ((forced, 2), (given, 1)):
        assert (sampled.token_id, sampled.rank) == (token, order.index(token) + 1)
        assert sampled.logprob == pytest.approx(expected[token], abs=1e-5)
    assert given.top == []


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_nothing_to_choose_says_so(sample, temperature):
    assert sample([1, np.nan, 2], SampleSpec(temperature=temperature))[0].token_id == -1
    assert sample([1, 2], SampleSpec(temperature=temperature, banned=[0, 1]))[0].token_id == -1


def test_lists_may_be_shared_by_samples_or_be_arrays(sample):
    logits, shared, bias = [4, 3, 2, 1], [0], [(3, 9.0)]
    lists = [shared, array("i", [0, 1]), array("h", [0, 1, 2]), array("i"), shared]
    for field in ("banned", "history"):
        specs = [SampleSpec(presence_penalty=9, **{field: ids}) for ids in lists]
        assert [x.token_id for x in sample(logits, *specs)] == [1, 2, 3, 0, 1]
    specs = [SampleSpec(bias=x) for x in (bias, [(2, 9.0)], bias)]
    assert [x.token_id for x in sample(logits, *specs)] == [3, 2, 3]
