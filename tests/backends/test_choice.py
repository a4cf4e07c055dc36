"""Choosing a backend, and sizing a GPU's cache, on made-up machines."""

from types import SimpleNamespace

import pytest
import torch

from sapwood import LoadError
from sapwood.backends import choice
from sapwood.backends.gpu.platform import GRAPH_BYTES, MARGIN_BYTES, CudaPlatform, HostPlatform
from sapwood.core.options import EngineOptions
from tests.support.runs import generate, open_llm

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    def resolve(num_gpus, has_extra=True, has_driver=True, **options):
        monkeypatch.setattr(choice, "GPU_DEVICE_FILES", [__file__] if num_gpus else [])
        monkeypatch.setattr(choice, "find_spec", lambda name: has_extra or None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
        resolved = choice.resolve(EngineOptions("m", **options))
        return resolved.device, resolved.backend

    return resolve


def test_auto(machine, caplog):
    assert (
        machine(0) == machine(1, device="cpu") == machine(1, backend="native") == ("cpu", "native")
    )
    assert machine(1) == ("cuda", "triton")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("fault", "advice"),
    [({"has_extra": False}, 'pip install ".[gpu]"'), ({"has_driver": False}, "sees none")],
)
def test_a_gpu_that_cannot_be_used_gets_a_line(machine, caplog, fault, advice):
    assert machine(1, **fault) == ("cpu", "native")
    [line] = caplog.messages
    assert advice in line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_gpus": 1, "has_extra": False, "device": "cuda"}, "pip install"),
        ({"num_gpus": 0, "device": "cuda"}, "sees 0 GPUs"),
        ({"num_gpus": 2, "tensor_parallel_size": 4}, "sees 2 GPUs, and 4"),
        ({"num_gpus": 0, "tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"num_gpus": 1, "device": "cuda", "backend": "native"}, "--backend native"),
        ({"num_gpus": 0, "backend": "torch", "deterministic": True}, "--deterministic"),
    ],
)
def test_refusals(machine, options, cause):
    with pytest.raises(LoadError, match=cause):
        machine(**options)


def test_options_without_effect_say_so(machine, caplog):
    machine(0, dtype="float16", enforce_eager=True, gpu_memory_utilization=0.5, deterministic=True)
    flags = {message.split()[0] for message in caplog.messages}
    assert flags == {"--dtype", "--enforce-eager", "--gpu-memory-utilization"}


def cache_bytes(monkeypatch, others, weights, step, **options):
    """On a card of 80 GB, of which other programs hold `others`."""
    held = SimpleNamespace(now=0, peak=0)
    for name, function in {
        "get_device_properties": lambda _: SimpleNamespace(name="a card", multi_processor_count=1),
        "mem_get_info": lambda _: (80 * GB - others - held.now, 80 * GB),
        "memory_reserved": lambda _: held.now,
        "max_memory_reserved": lambda _: held.peak,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    unused = "set_device is_bf16_supported graph_pool_handle empty_cache reset_peak_memory_stats"
    for name in (*unused.split(), "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: True)
    platform = CudaPlatform(EngineOptions("m", gpu_memory_utilization=0.9, **options), 0, weights)
    held.now = weights
    return platform.cache_bytes(lambda: setattr(held, "peak", weights + step), 0)


def test_the_cache_takes_what_the_weights_and_the_largest_step_leave(monkeypatch):
    assert cache_bytes(monkeypatch, 0, 16 * GB, 2 * GB) == 54 * GB - GRAPH_BYTES
    assert (
        cache_bytes(monkeypatch, 30 * GB, 16 * GB, 2 * GB, enforce_eager=True)
        == 32 * GB - MARGIN_BYTES
    )
    assert cache_bytes(monkeypatch, 0, 16 * GB, 2 * GB, kv_cache_memory_bytes=GB) == GB
    with pytest.raises(LoadError, match="too large for a card"):
        cache_bytes(monkeypatch, 0, 71 * GB, 2 * GB)


def test_the_profiling_step_is_as_large_as_a_step_can_be(tiny, monkeypatch):
    results = []
    monkeypatch.setattr(
        HostPlatform, "cache_bytes", lambda _, step, __: results.extend(step()) or 2**20
    )
    with open_llm(tiny, backend="torch", max_num_batched_tokens=200, max_num_seqs=8) as llm:
        assert len(results) == 8 + 128
        assert generate(llm, "hi", seed=0).outputs[0].token_ids
