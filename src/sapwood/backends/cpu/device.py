"""Starts the CPU's threads, and opens models on them."""

import logging
from collections.abc import Callable

from sapwood.backends import machine
from sapwood.backends.cpu import _native
from sapwood.backends.cpu.executor import CpuExecutor
from sapwood.backends.cpu.matrices import Matrices
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)


class CpuDevice:
    """The thread pool and the packed matrices that an engine's models share."""

    def __init__(self, options: EngineOptions, threads: _native.Device | None = None) -> None:
        """Engines that are given the same `threads` take turns on them."""
        self._device = threads or start_threads(options)
        self._matrices: Matrices = {}

    def open(
        self, model: Model, options: EngineOptions, reopen: Callable[[], Model], window_groups: bool
    ) -> Executor:
        return CpuExecutor(
            model, options, self._device, self._matrices, window_groups=window_groups
        )

    def open_beside(self, model: Model, options: EngineOptions, cache_tokens: int) -> Executor:
        return CpuExecutor(model, options, self._device, self._matrices, cache_tokens=cache_tokens)


def start_threads(options: EngineOptions) -> _native.Device:
    name = options.instruction_set
    if name == "auto":
        name = _native.instruction_sets()[0]
    num_threads = options.threads or machine.default_threads()
    if num_threads > (most := len(machine.allowed_cpus())):
        logger.warning(
            "--threads %d is more than the %d processors here, which is slow", num_threads, most
        )
    if name not in (usable := _native.instruction_sets()):
        raise LoadError(f"--instruction-set {name} cannot run here; {', '.join(usable)} can")
    nodes = machine.spread_threads(num_threads)
    try:
        device = _native.Device(name, num_threads, nodes)
    except (ValueError, TypeError, RuntimeError) as error:
        raise LoadError(f"cannot start {num_threads} threads of {name} kernels: {error}") from None
    where = f" on {len(nodes)} NUMA nodes" if nodes else ""
    logger.info("CPU: %s kernels, %d threads%s", name, num_threads, where)
    return device
