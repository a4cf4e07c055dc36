"""Picks the device and the backend. PyTorch is imported only if one of them needs it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.backends import sizing
from sapwood.core.errors import LoadError
from sapwood.core.ops import Executor, Model
from sapwood.core.options import EngineOptions

if TYPE_CHECKING:
    from sapwood.backends.cpu.executor import Cpu

logger = logging.getLogger(__name__)

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
INSTALL = 'run `pip install ".[gpu]"` in Sapwood\'s folder'


class Backend:
    """Opens models on one device. They share its threads, and any weights that they both use."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = resolve(options)
        self._cpu: Cpu | None = None
        self._gpu_matrices: dict[Any, Any] = {}

    def open(
        self,
        model: Model,
        reopen: Callable[[], Model],
        *,
        window_groups: bool = False,
        **changes: Any,
    ) -> Executor:
        """The main model, which comes last since its cache takes the memory that is left.

        `reopen` can be pickled, and gives it again in another process. `changes` are to options.
        With `window_groups`, sliding-window layers have page tables of their own.
        """
        options = replace(self.options, **changes)
        window_groups = window_groups and not model.is_encoder
        if options.tensor_parallel_size > 1:
            from sapwood.backends.gpu.ranks import RanksExecutor

            return RanksExecutor(model, reopen, options, window_groups)
        return self._open(model, options, None, window_groups)

    def open_beside(self, model: Model, cache_tokens: int, step_tokens: int | None) -> Executor:
        """A model that is not split between ranks, with a cache of at most `cache_tokens`."""
        options = replace(
            self.options,
            tensor_parallel_size=1,
            enable_lora=False,
            kv_cache_memory_bytes=None,
            kv_cache_dtype="auto",
            enforce_eager=self.options.enforce_eager or model.is_encoder,
            max_num_batched_tokens=step_tokens,
            max_model_len=None,
        )
        return self._open(model, options, cache_tokens, window_groups=False)

    def _open(
        self, model: Model, options: EngineOptions, cache_tokens: int | None, window_groups: bool
    ) -> Executor:
        if options.backend == "native":
            from sapwood.backends.cpu.executor import Cpu, CpuExecutor

            self._cpu = self._cpu or Cpu(options)
            return CpuExecutor(model, options, self._cpu, cache_tokens, window_groups)
        from sapwood.backends.gpu.executor import GpuExecutor

        executor = GpuExecutor(model, options, window_groups, shared_matrices=self._gpu_matrices)
        num_pages = executor.measure_capacity()
        if cache_tokens is not None:
            num_pages = sizing.pages_beside(cache_tokens, executor.page_tokens, num_pages)
        executor.allocate(num_pages)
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
