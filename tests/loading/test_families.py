"""What must hold for every family: each row of support/families/ goes through each test."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from sapwood import SamplingParams
from sapwood.models.registry import architectures
from tests.support.fake import real_engine
from tests.support.families import all_families
from tests.support.jobs import results, run_with_preemption
from tests.support.runs import TOKENS, open_llm, random_ids, score
from tests.support.thread_ranks import logits_of_ranks

FAMILIES = all_families()
PLAIN = {"speculative_config": "off", "enable_prefix_caching": False, "max_num_seqs": 1}


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    family = FAMILIES[request.param]
    return SimpleNamespace(family=family, folder=family.save(tmp_path_factory.mktemp("family")))


def test_every_generator_has_a_row():
    classes = architectures()
    tested = {classes[x.model_type] for x in FAMILIES.values() if x.model_type in classes}
    assert [name for name, x in classes.items() if not x.is_encoder and x not in tested] == []


def test_the_cpu_backend_as_saved_and_as_published(case, tmp_path):
    reference = case.family.reference_model(case.folder)
    case.family.assert_matches(case.folder, reference)
    if case.family.publish:
        case.family.assert_matches(case.family.publish(case.folder, tmp_path / "hub"), reference)


@pytest.mark.sweep(5)
def test_the_gpu_backend(case):
    reference = case.family.reference_model(case.folder, "eager")
    case.family.assert_matches(case.folder, reference, backend="torch")


@pytest.mark.sweep(3)
def test_two_ranks(case):
    whole, all_bytes = logits_of_ranks(case.folder, 1, TOKENS[:70])
    split, own_bytes = logits_of_ranks(case.folder, 2, TOKENS[:70])
    np.testing.assert_allclose(split, whole, atol=2e-3)
    assert own_bytes < 0.8 * all_bytes


@pytest.mark.sweep(5)
def test_same_bits_in_a_crowd_with_hits_drafts_preemption_and_a_restart(case, tmp_path):
    # Two tokens alone repeat themselves, so drafts are made, and some are right.
    params = SamplingParams(max_tokens=24, logprobs=2, allowed_token_ids=[60, 51], seed=0)
    shared = [(300, 0), (290, 9), (45, 3), (0, 5)]
    jobs = [([*TOKENS[:n], *random_ids(more, n), 60, 51, 60], params) for n, more in shared]
    alone = real_engine(case.folder, **PLAIN, threads=1)
    for job in jobs:
        alone.run(*job)

    num_hits = num_accepted = num_restored = 0
    for seed, step_tokens in enumerate((37, 512)):
        rng, options = random.Random(seed), {"speculative_config": {"method": "suffix"}}
        options |= {"max_num_batched_tokens": step_tokens, "cache_storage": tmp_path, "threads": 2}
        engine = real_engine(case.folder, always_drafts=True, **options)
        run_with_preemption(engine, jobs * 2, rng, [0, 3, 12], 0.4)
        assert results(engine) == results(alone) * 2
        num_accepted += engine.core.draft_policy.num_accepted
        num_hits += sum(x.num_cached_tokens > 0 for x in engine.outputs.values())
        num_restored += sum(bool(x.admission.num_restored) for x in engine.outputs)
    assert min(num_hits, num_accepted, num_restored) > 0


def test_dummy_weights(case):
    with open_llm(case.folder, load_format="dummy") as llm:
        assert all(np.isfinite(x.logprob) for row in score(llm, TOKENS[:9]) for x in row.values())
