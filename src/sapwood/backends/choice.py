"""Picks the device and the backend. PyTorch is imported only if one of them needs it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sapwood.core.errors import LoadError
from sapwood.core.ops import Executor, Model
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
INSTALL = 'run `pip install ".[gpu]"` in Sapwood\'s folder'


def open_executor(model: Model, reopen: Callable[[], Model], options: EngineOptions) -> Executor:
    """`reopen` can be pickled, and gives the model again in another process."""
    options = resolve(options)
    if options.backend == "native":
        from sapwood.backends.cpu.executor import CpuExecutor

        return CpuExecutor(model, options)
    if options.tensor_parallel_size > 1:
        from sapwood.backends.gpu.ranks import RanksExecutor

        return RanksExecutor(model, reopen, options)
    from sapwood.backends.gpu.executor import GpuExecutor

    executor = GpuExecutor(model, options)
    executor.allocate(executor.measure_capacity())
    return executor


def resolve(options: EngineOptions) -> EngineOptions:
    """Replaces `auto`, and refuses or reports the options that the choice cannot honour."""
    device, backend = options.device, options.backend
    if device == "auto":
        device = "cuda" if backend != "native" and _has_usable_gpu() else "cpu"
    if backend == "auto":
        backend = "triton" if device == "cuda" else "native"

    if backend == "native" and device == "cuda":
        raise LoadError("--backend native runs only with --device cpu")
    if backend == "native" and options.tensor_parallel_size > 1:
        raise LoadError(
            "--tensor-parallel-size needs GPUs, or --backend torch; a CPU has --threads"
        )
    if backend == "torch" and options.deterministic:
        raise LoadError("--deterministic needs the triton or native backend, not --backend torch")
    if backend != "native" and (missing := _missing_package(backend)):
        raise LoadError(f"the {backend} backend needs {missing}: {INSTALL}")
    if device == "cuda" and (count := _count_gpus()) < options.tensor_parallel_size:
        raise LoadError(f"PyTorch sees {count} GPUs, and {options.tensor_parallel_size} are needed")

    unused = ["threads"] if device == "cuda" else ["gpu_memory_utilization"]
    unused += ["dtype", "enforce_eager"] if backend == "native" else ["instruction_set"]
    for name in unused:
        if getattr(options, name) != getattr(EngineOptions, name):
            flag = name.replace("_", "-")
            logger.warning("--%s has no effect with the %s backend on %s", flag, backend, device)
    if backend != "native" and options.load_format == "mmap":
        logger.warning("--load-format mmap has no effect with the %s backend", backend)
    if (kv_type := options.kv_cache_dtype) not in ("auto", "int8"):
        logger.warning("--kv-cache-dtype %s is kept as int8, with a scale for each head", kv_type)
        kv_type = "int8"
    return replace(options, device=device, backend=backend, kv_cache_dtype=kv_type)


def _has_usable_gpu() -> bool:
    if not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return False
    if missing := _missing_package("triton"):
        logger.warning("using the CPU: there is a GPU, but no %s; %s", missing, INSTALL)
    elif _count_gpus() == 0:
        logger.warning("using the CPU: there is a GPU, but this build of PyTorch sees none")
    else:
        return True
    return False


def _missing_package(backend: str) -> str | None:
    return next((name for name in ("torch", backend) if find_spec(name) is None), None)


def _count_gpus() -> int:
    import torch

    # Counting alone includes cards whose driver is too old for this build.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
