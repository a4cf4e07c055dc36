"""Loads a model onto the CPU, sizes its KV cache, and runs a step as one native call."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sapwood.backends import machine, sizing
from sapwood.backends.cpu import _native
from sapwood.backends.cpu.recorder import Recorder
from sapwood.core.batch import Chunk, Drawn
from sapwood.core.errors import LoadError
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)


class CpuExecutor:
    page_tokens = _native.PAGE_TOKENS
    is_in_host_memory = True
    runs_ahead = False  # Planning would only take a core from the kernels.

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.step_tokens = options.max_num_batched_tokens or sizing.CPU_STEP_TOKENS
        maps = options.load_format == "mmap" or not sizing.fits_in_memory(model.weight_bytes)
        held_bytes = model.converted_bytes if maps else model.weight_bytes
        cache_bytes = sizing.host_cache_bytes(held_bytes, options.kv_cache_memory_bytes)
        if maps and options.load_format != "mmap":
            logger.warning("the weights do not fit in memory, and will run from their file, slowly")
        device = _open_device(options)
        self.numerics = f"native {device.instruction_set} {options.kv_cache_dtype}"
        recorder = Recorder(device, int8_cache=options.kv_cache_dtype == "int8", maps=maps)
        self._program = recorder.program
        try:
            self._program.finish(model.forward(recorder))
            self.page_bytes = self._program.page_bytes()
            self.num_pages = sizing.count_pages(cache_bytes, self.page_bytes)
            self._program.allocate_pages(self.num_pages)
        except MemoryError:
            raise LoadError("the system refused the memory for the model and its cache") from None
        sizing.log_sizes(model.weight_bytes, cache_bytes, self.num_pages * self.page_tokens)

    def copy_page(self, source: int, target: int) -> None:
        self._program.copy_page(source, target)

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        pages = [memoryview(self._program.read_page(page_id)) for page_id in page_ids]
        return lambda: pages

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        for page_id, page in zip(page_ids, pages, strict=True):
            self._program.write_page(page_id, page)

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[Drawn]]:
        results = [Drawn(*row) for row in self._program.step(batch)]
        return lambda: results

    def logits(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        rows = np.frombuffer(self._program.forward(batch), np.float32)
        return rows.reshape(sum(len(chunk.draws) for chunk in batch), -1)

    def check(self) -> None:
        """Nothing runs between steps, so nothing can fail there."""

    def close(self) -> None:
        """The threads and the memory go with this object."""


def _open_device(options: EngineOptions) -> _native.Device:
    name = options.instruction_set
    if name == "auto":
        name = _native.instruction_sets()[0]
    num_threads = options.threads or machine.default_threads()
    try:
        device = _native.Device(name, num_threads)
    except (ValueError, TypeError, RuntimeError) as error:
        raise LoadError(f"cannot start {num_threads} threads of {name} kernels: {error}") from None
    logger.info("CPU: %s kernels, %d threads", name, num_threads)
    return device
