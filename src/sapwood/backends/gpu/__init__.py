"""The GPU backend: PyTorch for memory and dense products, Triton for the rest."""

from dataclasses import replace

from sapwood.backends.registry import BackendSpec, Device, register
from sapwood.core.options import EngineOptions


def _start(options: EngineOptions) -> Device:
    from sapwood.backends.gpu.device import GpuDevice

    return GpuDevice()


_TRITON = BackendSpec(
    "triton",
    _start,
    devices=("cuda", "cpu"),
    default_for="cuda",
    packages=("torch", "triton"),
    has_tensor_parallelism=True,
    has_pipeline_parallelism=True,
    has_expert_parallelism=True,
    can_span_machines=True,
    can_offload=True,
    can_be_deterministic=True,
    has_fp8_cache=True,
)
register(_TRITON)
register(
    replace(
        _TRITON, name="torch", default_for=None, packages=("torch",), can_be_deterministic=False
    )
)
