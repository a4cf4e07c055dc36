"""Loads a model onto the CPU, sizes its KV cache, and runs a step as one native call."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sapwood.backends.cpu import _native, machine
from sapwood.backends.cpu.recorder import Recorder
from sapwood.core.batch import Chunk, Drawn
from sapwood.core.errors import LoadError
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)

WORKING_BYTES = 128 << 20  # Activations, the tokenizer and the server.


class CpuExecutor:
    page_tokens = _native.PAGE_TOKENS

    def __init__(self, model: Model, weight_bytes: int, options: EngineOptions) -> None:
        available = machine.available_bytes()
        spare = available - weight_bytes - WORKING_BYTES
        if spare <= 0:
            raise LoadError(
                f"the model is too large for memory: it needs {_size(weight_bytes + WORKING_BYTES)}"
                f" and {_size(available)} is available; a quantised GGUF file is smaller"
            )
        cache_bytes = options.kv_cache_memory_bytes or spare // 2
        if cache_bytes > spare:
            raise LoadError(
                f"--kv-cache-memory-bytes asks for {_size(cache_bytes)}, "
                f"and {_size(spare)} is available beside the model"
            )
        recorder = Recorder(_open_device(options))
        self._program = recorder.program
        try:
            self._program.finish(model.forward(recorder))
            page_bytes = self._program.page_bytes()
            self.num_pages = cache_bytes // page_bytes
            if self.num_pages == 0:
                raise LoadError(f"a KV cache of {cache_bytes} bytes is under a page ({page_bytes})")
            self._program.allocate_pages(self.num_pages)
        except MemoryError:
            raise LoadError("the system refused the memory for the model and its cache") from None
        logger.info(
            "weights: %s; KV cache: up to %s, or %s tokens",
            _size(weight_bytes),
            _size(cache_bytes),
            f"{self.num_pages * self.page_tokens:,}",
        )

    def copy_page(self, source: int, target: int) -> None:
        self._program.copy_page(source, target)

    def run(self, batch: Sequence[Chunk]) -> list[Drawn]:
        return [Drawn(*row) for row in self._program.step(batch)]

    def logits(self, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        rows = np.frombuffer(self._program.forward(batch), np.float32)
        return rows.reshape(sum(len(chunk.draws) for chunk in batch), -1)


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


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"
