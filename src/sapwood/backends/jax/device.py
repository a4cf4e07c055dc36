"""Starts JAX on one platform, and opens models on a mesh of its devices."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from sapwood.backends.choice import INSTALL
from sapwood.backends.jax.executor import JaxExecutor
from sapwood.backends.jax.program import LoadedParameters
from sapwood.backends.jax.target import AXIS, Target
from sapwood.core.errors import LoadError, first_line
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions


class JaxDevice:
    def __init__(self, options: EngineOptions) -> None:
        _check(options)
        self._devices, self._loaded = _find_devices(options), LoadedParameters()
        if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            _configure("jax_compilation_cache_dir", str(home / "sapwood/jax"))
            _configure("jax_persistent_cache_min_compile_time_secs", 0)

    def open(
        self, model: Model, options: EngineOptions, reopen: Callable[[], Model], window_groups: bool
    ) -> Executor:
        return self._open(model, options, window_groups, None)

    def open_beside(self, model: Model, options: EngineOptions, cache_tokens: int) -> Executor:
        return self._open(model, options, False, cache_tokens)

    def _open(
        self, model: Model, options: EngineOptions, window_groups: bool, cache_tokens: int | None
    ) -> Executor:
        mesh = Mesh(np.array(self._devices[: options.tensor_parallel_size]), (AXIS,))
        target = Target.of(mesh, options)
        try:
            return JaxExecutor(model, options, target, self._loaded, window_groups, cache_tokens)
        except jax.errors.JaxRuntimeError as error:  # As when the device's memory runs out.
            raise LoadError(f"XLA cannot load the model: {first_line(error)}") from error


def _check(options: EngineOptions) -> None:
    lacking = {
        "LoRA adapters": options.enable_lora or options.lora_modules or options.lora_dir,
        "--dtype float16": options.dtype in ("float16", "half"),
        "--kv-cache-dtype int8 (it has fp8)": options.kv_cache_dtype == "int8",
    }
    if names := [name for name, is_asked in lacking.items() if is_asked]:
        raise LoadError(f"the jax backend does not support {' or '.join(names)}")
    if options.device != "tpu":
        return
    if (options.embedding_model or options.rerank_model) and options.engine_isolation != "thread":
        raise LoadError(
            "only one process can use a TPU, so --embedding-model and --rerank-model need "
            "--engine-isolation thread"
        )
    if find_spec("libtpu") is None:
        raise LoadError(f"--device tpu needs libtpu: {INSTALL.format('tpu')}")


def _find_devices(options: EngineOptions) -> list[jax.Device]:
    """Naming the platform keeps JAX from looking for any other."""
    platform, count = options.device, options.tensor_parallel_size
    _configure("jax_platforms", platform)
    if platform == "cpu" and count > 1:
        with suppress(RuntimeError):  # JAX has already started, with the devices that it has.
            _configure("jax_num_cpu_devices", count)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise LoadError(f"JAX cannot use --device {platform}: {first_line(error)}") from None
    if len(devices) < count:
        raise LoadError(f"JAX sees {len(devices)} {platform} devices, and {count} are needed")
    return list(devices)


def _configure(name: str, value: object) -> None:
    jax.config.update(name, value)  # type: ignore[no-untyped-call]
