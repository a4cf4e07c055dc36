"""What can be shown of a TPU's programs without one: its kernels' results, and that they lower."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import gguf
import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from sapwood.backends.jax import attention
from sapwood.backends.jax.executor import JaxExecutor
from sapwood.backends.jax.lowering import Builder
from sapwood.backends.jax.matrices import Matrices, add_matrices
from sapwood.backends.jax.pages import Pages
from sapwood.backends.jax.program import LoadedParameters, Program
from sapwood.backends.jax.rules import experts
from sapwood.backends.jax.target import AXIS, Target
from sapwood.backends.state_groups import StateGroups
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Weight
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.models.registry import build_model
from sapwood.weights.converted import dequantized
from tests.support.runs import random_ids

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096}
LLAMA_8B |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "max_position_embeddings": 131072}
MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
MIXTRAL |= {"num_hidden_layers": 1, "sliding_window": 4096}
# Three KV heads of 16 are padded for the kernel, to four of 128.
MISTRAL = {"model_type": "mistral", "vocab_size": 333, "hidden_size": 96, "intermediate_size": 64}
MISTRAL |= {"num_hidden_layers": 1, "max_position_embeddings": 1024}
MISTRAL |= {"num_attention_heads": 6, "num_key_value_heads": 3, "sliding_window": 290}
GGUF_TYPES = "Q8_0", "Q4_0", "Q5_0", "MXFP4", "Q4_1"


def open_model(folder, **options):
    options = EngineOptions(str(folder), **options)
    return build_model(open_checkpoint(options)[1]), options


def dummy_model(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(folder, load_format="dummy", **options)


def lower_for_tpu(model, options, kind, size, bucket):
    mesh = AbstractMesh((size,), (AXIS,), abstract_device=AbstractDevice(kind, 1, "tpu"))
    program = Program(model, options, Target.of(mesh, options), window_groups=True)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = program.trace(program.buckets[bucket], num_pages=9000)
        return program, traced.lower(lowering_platforms=("tpu",)).as_text()


@contextmanager
def interpreting():
    """With the HLO interpreter. The newer one cannot reshape a reference, as attention does."""

    def store(ref, values, mask):
        ref[...] = jax.numpy.where(mask, values, ref[...])

    with pytest.MonkeyPatch.context() as patch, pltpu.force_tpu_interpret_mode(True):
        patch.setattr(pltpu, "store", store)  # The interpreter fails on a masked store to a view.
        yield


@pytest.mark.parametrize(
    ("config", "kind", "size", "bucket", "options"),
    [
        (LLAMA_8B, "TPU v5 lite", 4, 0, {}),
        (LLAMA_8B, "TPU v6 lite", 1, -1, {}),
        (MIXTRAL, "TPU v6 lite", 8, 1, {"kv_cache_dtype": "fp8"}),
    ],
    ids=["llama-v5e", "llama-v6e", "mixtral-v6e"],
)
def test_a_whole_step_lowers(tmp_path, config, kind, size, bucket, options):
    model, options = dummy_model(tmp_path, config, device="tpu", **options)
    program, text = lower_for_tpu(model, options, kind, size, bucket)
    assert all(x.uses_kernel for x in program.pages.layers.values())
    assert text.count("call @ragged_paged_attention") == config["num_hidden_layers"]
    assert text.count("call @gmm") == 3 * (config is MIXTRAL)
    assert "@tpu_custom_call" in text
    assert "jax.buffer_donor" in text or "tf.aliasing_output" in text
    if config is LLAMA_8B:
        assert size * program.rank_weight_bytes == pytest.approx(16.06e9, rel=0.001)
        assert size * program.pages.rank_page_bytes == 16 * 32 * 2 * 8 * 128 * 2


def test_the_attention_kernel_equals_plain_xla_in_interpret_mode(tmp_path, monkeypatch):
    """Pages that a sequence has not written are NaN, and those behind its window are gone."""
    monkeypatch.setattr(attention, "KERNEL_TABLE_WORDS", 256)  # Two sequences in each call.
    sizes = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "kv_cache_memory_bytes": "800k"}
    model, options = dummy_model(tmp_path, MISTRAL, device="cpu", dtype="bfloat16", **sizes)
    plain = Target.of(Mesh(jax.devices()[:1], (AXIS,)), options)
    past = np.random.default_rng(0).normal(0, 2, (19, 16, 3, 2, 16)).astype(plain.dtype)
    chunks = [(1, 320, [-1, *range(1, 21)]), (9, 0, [21]), (5, 30, [2, 3, 22])]
    batch = [Chunk(random_ids(n, n), at, pages, [SampleSpec()] * n) for n, at, pages in chunks]

    def logits(target):
        executor = JaxExecutor(model, options, target, LoadedParameters(), False, None)
        [layer] = executor.program.pages.layers.values()
        assert layer.uses_kernel == target.has_kernels
        num_heads, dim, _ = layer.stored
        pages = np.full((23, 16, num_heads, 2, dim), np.nan, plain.dtype)
        pages[1:20] = 0
        pages[1:20, :, :3, :, :16] = past
        executor.write_pages(range(23), [x.view(np.uint8).ravel().data for x in pages])
        return executor.logits(batch)

    expected = logits(plain)
    with interpreting():
        found = logits(replace(plain, has_kernels=True))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, atol=0.03 * expected.std())


@pytest.mark.parametrize("has_kernels", [True, False])
def test_grouped_products_in_interpret_mode_and_in_plain_xla(has_kernels, monkeypatch):
    """Groups are empty or cross tiles, and no size is a whole number of tiles."""
    monkeypatch.setattr(experts, "KERNEL_TILE", 128)
    target = replace(Target.of(None, EngineOptions("none", device="tpu")), has_kernels=has_kernels)
    rng, sizes = np.random.default_rng(0), np.array([3, 0, 140, 7, 0], np.int32)
    owners = np.arange(len(sizes)).repeat(sizes)
    x, stack = (rng.integers(-4, 5, shape).astype(float) for shape in ((150, 160), (5, 136, 160)))
    multiply = jax.jit(partial(experts.multiply_groups, target))
    with interpreting():
        found = multiply(owners, sizes, Matrices(stack.astype(target.dtype)), x)
    np.testing.assert_array_equal(found, np.einsum("ti,toi->to", x, stack[owners]))


@pytest.mark.parametrize(
    ("dtype", "run"), [("FP8", 64), ("FP8", 192), *((x, 32) for x in GGUF_TYPES)]
)
def test_quantised_weights_take_a_byte_each_on_uneven_ranks(dtype, run):
    rng, shares = np.random.default_rng(0), [range(64), range(64, 192)]
    values = rng.normal(size=(5, 192)).astype(np.float32)
    if dtype == "FP8":
        scales = rng.random((5, 192 // run, 1), np.float32).repeat(run // 32, 1)
        codes = values.astype(jax.numpy.float8_e4m3fn).reshape(5, -1, 32)
        data = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], 2).reshape(5, -1)
    else:
        data = gguf.quantize(values, gguf.GGMLQuantizationType[dtype])
    weight = Weight("w", dtype, values.shape, data, scale=0.5, scale_run=run)
    target = Target.of(Mesh(jax.devices()[:2], (AXIS,)), EngineOptions("none", device="cpu"))
    parameter = add_matrices(Builder(None, [], target, None), [weight], columns=shares)
    expected = dequantized(data, dtype) * 0.5
    multiply = jax.jit(lambda x: x.multiply(jax.numpy.eye(128), target.dtype).T)
    for rank, share in enumerate(shares):
        matrices = parameter.load(rank)
        assert matrices.codes.itemsize == 1
        assert [x.shape for x in matrices] == [x.shape for x in parameter.shapes]
        own = np.pad(expected[:, share], [(0, 0), (0, 128 - len(share))])
        error = np.abs(own).max() / 253 if dtype == "Q4_1" else 0  # Half a step of int8.
        np.testing.assert_allclose(multiply(matrices), own, rtol=3e-7, atol=error)


def test_a_recurrent_state_keeps_all_its_bits_in_16_bit_pages():
    options = EngineOptions("none", device="cpu", dtype="bfloat16")
    target = Target.of(Mesh(jax.devices()[:1], (AXIS,)), options)
    pages, units = Pages(target, {}, StateGroups(), is_encoder=False), np.array([3, 0])
    floats = np.random.default_rng(0).normal(size=1500).astype(np.float32)
    assert len(pages.add_state(len(floats))) == len(units)
    pool = np.zeros((4, 16, *pages.unit_shape), pages.dtype)
    pool = jax.jit(pages.write_state)(pool, units, floats)
    np.testing.assert_array_equal(np.asarray(jax.jit(pages.read_state)(pool, units))[:1500], floats)
