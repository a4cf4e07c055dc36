"""The JAX backend, for TPUs. It runs the same programs on XLA's CPU device."""

from sapwood.backends.registry import BackendSpec, Device, register
from sapwood.core.options import EngineOptions


def _start(options: EngineOptions) -> Device:
    from sapwood.backends.jax.device import JaxDevice

    return JaxDevice(options)


register(
    BackendSpec(
        "jax",
        _start,
        devices=("tpu", "cpu"),
        default_for="tpu",
        packages=("jax",),
        extra="tpu",
        unused_options=("instruction_set", "enforce_eager", "threads"),
        has_tensor_parallelism=True,
        has_fp8_cache=True,
    )
)
