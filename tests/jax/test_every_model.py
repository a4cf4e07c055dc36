"""Every tiny model against its reference. It compiles for minutes: set SAPWOOD_TEST_JAX=all."""

import os
from dataclasses import replace

import pytest

from sapwood import LoadError
from sapwood.backends.jax.target import Target

if os.environ.get("SAPWOOD_TEST_JAX") != "all":
    pytest.skip("set SAPWOOD_TEST_JAX=all to run every model in JAX", allow_module_level=True)

from tests.jax.test_tpu import interpreting, lower_for_tpu, open_model
from tests.rag import test_families, test_image_families
from tests.speculation import test_mtp
from tests.speculation.draft_logits import check_draft_logits
from tests.support.encoders import ENCODERS
from tests.support.families import all_families
from tests.support.runs import errors
from tests.support.seeing import SEERS, reference_seer

FAMILIES = all_families()
JAX = {"backend": "jax", "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_generators(name, size, tmp_path):
    family = FAMILIES[name]
    reference = family.reference_model(family.save(tmp_path), "eager")
    try:
        found = errors(tmp_path, reference, **JAX, tensor_parallel_size=size)
    except LoadError as error:
        assert "the jax backend lacks these ops" in str(error) or "cannot split" in str(error)
        pytest.skip(f"{name}: {error}")
    assert found.max() < 1e-3
    model, options = open_model(tmp_path, device="tpu")
    program, text = lower_for_tpu(model, options, "TPU v6 lite", size, 1)
    uses_kernel = any(x.uses_kernel for x in program.pages.layers.values())
    assert ("call @ragged_paged_attention" in text) == uses_kernel


@pytest.fixture
def with_kernels(monkeypatch):
    plain = Target.of
    monkeypatch.setattr(Target, "of", lambda *x: replace(plain(*x), has_kernels=True))
    with interpreting():
        yield


@pytest.mark.parametrize("name", ["gemma2", "gemma4-moe", "qwen3.5-moe"])
def test_generators_with_interpreted_kernels(name, tmp_path, with_kernels):
    reference = FAMILIES[name].reference_model(FAMILIES[name].save(tmp_path), "eager")
    assert errors(tmp_path, reference, **JAX).max() < 1e-3


def test_images_with_interpreted_kernels(tmp_path, with_kernels):
    test_images("gemma3", tmp_path)


def test_an_fp8_cache_with_interpreted_kernels(tiny, with_kernels):
    test_an_fp8_cache(tiny, "fp8")


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "fp8_e5m2"])
def test_an_fp8_cache(tiny, kv_cache_dtype):
    """The cache is small, since the interpreter widens all of it for each page that it reads."""
    reference = FAMILIES["llama"].reference_model(tiny, "eager")
    found, expected = (
        errors(tiny, reference, **options, kv_cache_dtype=kv_cache_dtype).mean()
        for options in (JAX | {"kv_cache_memory_bytes": "400k"}, {"backend": "torch"})
    )
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("name", SEERS)
def test_images(name, tmp_path):
    folder = SEERS[name].save(tmp_path)
    reference = reference_seer(folder, "eager")
    assert test_image_families.errors(folder, SEERS[name], reference, **JAX).max() < 1e-3


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name, tmp_path):
    row, folder = ENCODERS[name], ENCODERS[name].saved(tmp_path)
    test_families.assert_matches(row, folder, row.expected(folder), backend="jax")


def test_a_models_own_draft_head(tmp_path):
    saved = FAMILIES["qwen3.5"].save(tmp_path / "bare")
    folder = test_mtp.with_head(saved, tmp_path / "whole", test_mtp.QWEN)
    check_draft_logits(test_mtp.Reference(folder), folder, test_mtp.MTP, "jax", 0.01)
