"""The CPU backend, which binds the kernels in csrc/."""

from sapwood.backends.registry import BackendSpec, Device, register
from sapwood.core.options import EngineOptions


def _start(options: EngineOptions) -> Device:
    from sapwood.backends.cpu.device import CpuDevice

    return CpuDevice(options)


register(
    BackendSpec(
        "native",
        _start,
        devices=("cpu",),
        default_for="cpu",
        unused_options=("dtype", "enforce_eager"),
        can_be_deterministic=True,
        can_map_weights=True,
    )
)
