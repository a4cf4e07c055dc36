"""Picks the device and the backend. PyTorch is imported only if one of them needs it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sapwood.backends.ray_ranks import choose_launcher
from sapwood.backends.registry import BackendSpec, Device, all_backends
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
OFFLOAD_OPTIONS = ["n_gpu_layers", "n_cpu_moe", "cpu_moe"]
INSTALL = 'run `pip install ".[{}]"` in Sapwood\'s folder'


class Backend:
    """Opens models on one device. They share its threads, and any weights that they both use."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = resolve(options)

    @cached_property
    def _device(self) -> Device:
        """Started by the first model, so that what is quick to refuse comes before it."""
        return all_backends()[self.options.backend].start(self.options)

    def open(
        self,
        model: Model,
        reopen: Callable[[], Model],
        *,
        window_groups: bool = False,
        **changes: Any,
    ) -> Executor:
        """Opens the main model. Call it last, since its cache takes the memory that is left.

        `reopen` is pickled, to build the model in another process. `changes` override options.
        With `window_groups`, sliding-window layers have page tables of their own.
        """
        options = replace(self.options, **changes)
        return self._device.open(model, options, reopen, window_groups and not model.is_encoder)

    def open_beside(
        self, model: Model, cache_tokens: int, step_tokens: int | None, **changes: Any
    ) -> Executor:
        """Opens a draft model or an encoder, on one rank, with at most `cache_tokens` of cache."""
        options = replace(
            self.options,
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            enable_expert_parallel=False,
            enable_lora=False,
            kv_cache_memory_bytes=None,
            kv_cache_dtype="auto",
            enforce_eager=self.options.enforce_eager or model.is_encoder,
            max_num_batched_tokens=step_tokens,
            max_model_len=None,
            **changes,
        )
        return self._device.open_beside(model, options, cache_tokens)


def resolve(options: EngineOptions) -> EngineOptions:
    """Replaces `auto`, and refuses or reports the options that the choice cannot honour."""
    device, backends = options.device, all_backends()
    if device == "auto":
        takes_gpu = options.backend == "auto" or "cuda" in backends[options.backend].devices
        device = "cuda" if takes_gpu and has_usable_gpu() else "cpu"
    spec = _default_backend(device) if options.backend == "auto" else backends[options.backend]
    backend = spec.name

    if device not in spec.devices:
        raise LoadError(f"--backend {backend} runs only with --device {' or '.join(spec.devices)}")
    _check_parallelism(options, spec)
    if options.deterministic and not spec.can_be_deterministic:
        able = " or ".join(sorted(x.name for x in backends.values() if x.can_be_deterministic))
        raise LoadError(f"--deterministic needs the {able} backend, not --backend {backend}")
    if missing := _missing_package(spec):
        raise LoadError(f"the {backend} backend needs {missing}: {INSTALL.format(spec.extra)}")
    launcher = options.distributed_executor_backend
    if options.num_ranks > 1 and spec.can_span_machines:
        launcher = choose_launcher(options)
    num_needed = 1 if launcher == "ray" else options.num_ranks
    if device == "cuda" and (count := _count_gpus()) < num_needed:
        raise LoadError(f"PyTorch sees {count} GPUs, and {num_needed} are needed")

    unused = [*spec.unused_options, *["gpu_memory_utilization"] * (device == "cpu")]
    if not spec.can_offload:  # If it can, only the model shows whether the CPU has work.
        unused += [*OFFLOAD_OPTIONS, *["threads"] * (device != "cpu")]
    for name in unused:
        if getattr(options, name) != getattr(EngineOptions, name):
            flag = name.replace("_", "-")
            logger.warning("--%s has no effect with the %s backend on %s", flag, backend, device)
    if options.load_format == "mmap" and not (spec.can_map_weights or spec.can_offload):
        logger.warning("--load-format mmap has no effect with the %s backend", backend)
    kv_type = options.kv_cache_dtype
    if kv_type not in ("auto", "int8") and not (kv_type.startswith("fp8") and spec.has_fp8_cache):
        logger.warning("--kv-cache-dtype %s is kept as int8, with a scale for each head", kv_type)
        kv_type = "int8"
    options = replace(options, distributed_executor_backend=launcher)
    return replace(options, device=device, backend=backend, kv_cache_dtype=kv_type)


def _check_parallelism(options: EngineOptions, spec: BackendSpec) -> None:
    has_ranks, is_wide = options.num_ranks > 1, options.tensor_parallel_size > 1
    asked = {
        "--tensor-parallel-size": (is_wide, spec.has_tensor_parallelism),
        "--pipeline-parallel-size": (
            options.pipeline_parallel_size > 1,
            spec.has_pipeline_parallelism,
        ),
        "--enable-expert-parallel": (
            is_wide and options.enable_expert_parallel,
            spec.has_expert_parallelism,
        ),
        "--distributed-executor-backend ray": (
            has_ranks and options.distributed_executor_backend == "ray",
            spec.can_span_machines,
        ),
    }
    for flag, (is_asked, is_able) in asked.items():
        if is_asked and not is_able:
            advice = "; a CPU has --threads" if spec.default_for == "cpu" else ""
            raise LoadError(f"{flag} needs GPUs, or --backend torch{advice}")
    if is_wide and spec.can_offload and (options.cpu_moe or options.n_cpu_moe):
        flag = "--cpu-moe" if options.cpu_moe else "--n-cpu-moe"
        raise LoadError(f"{flag} works with --pipeline-parallel-size, not --tensor-parallel-size")
    if options.enable_expert_parallel and not is_wide:
        logger.warning("--enable-expert-parallel has no effect without --tensor-parallel-size")
    if options.distributed_executor_backend == "ray" and not has_ranks:
        logger.warning("--distributed-executor-backend has no effect on one rank")


def release_device_memory(options: EngineOptions) -> None:
    """PyTorch keeps a GPU's freed memory for this process, unless it is asked for it."""
    if options.device == "cuda":
        import torch

        torch.cuda.empty_cache()


def has_usable_gpu() -> bool:
    if not any(Path(file).exists() for file in GPU_DEVICE_FILES):
        return False
    if missing := _missing_package(_default_backend("cuda")):
        advice = INSTALL.format("gpu")
        logger.warning("using the CPU: there is a GPU, but no %s; %s", missing, advice)
    elif _count_gpus() == 0:
        logger.warning("using the CPU: there is a GPU, but this build of PyTorch sees none")
    else:
        return True
    return False


def _default_backend(device: str) -> BackendSpec:
    return next(spec for spec in all_backends().values() if spec.default_for == device)


def _missing_package(spec: BackendSpec) -> str | None:
    return next((name for name in spec.packages if find_spec(name) is None), None)


def _count_gpus() -> int:
    import torch

    # Counting alone includes cards whose driver is too old for this build.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
