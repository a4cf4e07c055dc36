"""Loads a pool's models: on a CPU within one budget and on one set of threads, else one by one."""

import gc
import logging
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from sapwood.backends import machine, sizing
from sapwood.backends.choice import Backend, release_device_memory, resolve
from sapwood.backends.cpu import _native
from sapwood.backends.cpu.device import CpuDevice, start_threads
from sapwood.backends.cpu.pages import measure_pages
from sapwood.cache.sizes import StateSizes
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions
from sapwood.core.pool_options import PoolOptions
from sapwood.engine.encoders.loading import is_encoder
from sapwood.engine.loaded_models import LoadedModels
from sapwood.engine.pool.library import ModelEntry
from sapwood.engine.pool.residency import Reserve
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.models.registry import architectures
from sapwood.weights import hub

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.8  # Of what is available at the start.
# A generator's KV cache has room for so many whole contexts, up to this share of the budget.
CACHE_CONTEXTS, CACHE_SHARE = 4, 0.25
# If the launch line gives these, they are meant for its generators.
NOT_FOR_ENCODERS = (
    *("max_model_len", "enable_lora", "cache_storage", "enable_hierarchical_cache"),
    *("speculative_config", "speculative_algorithm", "tensor_parallel_size"),
    "pipeline_parallel_size",
)
COLLECT_TRIES, COLLECT_PAUSE_S = 20, 0.05


class ModelLoader:
    """Opens and closes a library's models, and sets the limits that `Residency` keeps."""

    def __init__(self, options: EngineOptions, pool: PoolOptions) -> None:
        self.options = resolve(options)
        self.max_bytes = pool.models_memory or int(MEMORY_SHARE * machine.available_bytes())
        self.max_models = pool.max_loaded_models or math.inf
        # A budget is kept only of this process's main memory.
        is_native = self.options.backend == "native"
        is_shared = is_native and options.engine_isolation != "process"
        self._threads = start_threads(options) if is_shared else None
        self._closed: weakref.WeakSet[object] = weakref.WeakSet()
        _import_ahead()
        if self._threads:
            logger.info("memory for models: up to %s", sizing.size(self.max_bytes))
            return
        cause = "--engine-isolation process" if is_native else f"the {self.options.backend} backend"
        alone = f"with {cause}, a pool holds one model at a time"
        if pool.models_memory or (pool.max_loaded_models or 1) > 1:
            flag = "--models-memory" if pool.models_memory else "--max-loaded-models"
            raise LoadError(f"{flag} cannot be used: {alone}")
        logger.info("%s", alone)
        self.max_bytes, self.max_models = 0, 1

    def load(self, entry: ModelEntry, reserve: Reserve) -> LoadedModels:
        if entry.stored.problem:
            raise LoadError(entry.stored.problem)
        with hub.without_downloads():
            opened = open_checkpoint(options := entry.options)
            if is_encoder(opened, options):
                inherited = (x for x in NOT_FOR_ENCODERS if x not in entry.own_options)
                options = replace(options, **{x: getattr(EngineOptions, x) for x in inherited})
            if self._threads is None:
                reserve(0)
                return LoadedModels(options, opened)
            backend = _BudgetedBackend(options, self._threads, reserve, self.max_bytes)
            try:
                return LoadedModels(options, opened, backend)
            finally:
                self._threads.end_arena()

    def close(self, models: LoadedModels) -> None:
        models.close()
        parts = (models.tokenizer, models.generator, *models.encoders.values())
        self._closed.update(filter(None, parts))

    def collect(self) -> None:
        """Frees closed models, allowing a moment for their last requests to let go of them."""
        for _ in range(COLLECT_TRIES):
            gc.collect()
            if not self._closed:
                break
            time.sleep(COLLECT_PAUSE_S)
        else:
            logger.warning("an unloaded model is still referred to, and keeps its memory for now")
            self._closed.clear()
        machine.release_freed_memory()
        release_device_memory(self.options)


def _import_ahead() -> None:
    """Imports at the start what a load would, so that the first request does not wait for it."""
    architectures()
    for name in ("gguf.constants", "sapwood.text.from_folder", "sapwood.text.from_gguf"):
        import_module(name)


class _BudgetedBackend(Backend):
    """Reserves room for each part of a model just before its weights are read.

    By then the model has passed the checks of its files, so a bad one evicts no other.
    """

    def __init__(
        self, options: EngineOptions, threads: _native.Device, reserve: Reserve, max_bytes: int
    ) -> None:
        super().__init__(options)
        self._device, self._reserve = CpuDevice(self.options, threads), reserve
        self._max_bytes, self._num_reserved = max_bytes, 0

    def open(
        self,
        model: Model,
        reopen: Callable[[], Model],
        *,
        window_groups: bool = False,
        **changes: Any,
    ) -> Executor:
        options, held = self.options, self._held_bytes(model)
        is_int8 = options.kv_cache_dtype == "int8"
        page_bytes, layout = measure_pages(model, is_int8=is_int8, window_groups=window_groups)
        step_tokens = options.max_num_batched_tokens or sizing.CPU_STEP_TOKENS
        sizes = StateSizes(layout, _native.PAGE_TOKENS, step_tokens)
        context = min(options.max_model_len or model.context_length, model.context_length)
        context_bytes = sizes.sequence_pages(context) * page_bytes
        least = context_bytes if options.max_model_len else sizes.sequence_pages(1) * page_bytes
        most = min(int(CACHE_SHARE * self._max_bytes), self._max_bytes - self._num_reserved - held)
        usual = max(least, min(CACHE_CONTEXTS * context_bytes, most))
        self._take(held + (options.kv_cache_memory_bytes or usual))
        # Other programs may have taken memory that the budget counts on.
        spare = machine.available_bytes() - held - sizing.WORKING_BYTES
        cache_bytes = options.kv_cache_memory_bytes or max(least, min(usual, spare))
        changes |= {"kv_cache_memory_bytes": cache_bytes}
        return super().open(model, reopen, window_groups=window_groups, **changes)

    def open_beside(
        self, model: Model, cache_tokens: int, step_tokens: int | None, **changes: Any
    ) -> Executor:
        page_bytes = measure_pages(model, window_groups=False)[0]
        self._take(self._held_bytes(model) + -(-cache_tokens // _native.PAGE_TOKENS) * page_bytes)
        return super().open_beside(model, cache_tokens, step_tokens, **changes)

    def _held_bytes(self, model: Model) -> int:
        """Its weights, and for the first part, the tokenizer and the activations."""
        maps = self.options.load_format == "mmap"
        working = 0 if self._num_reserved else sizing.WORKING_BYTES
        return working + (model.converted_bytes if maps else model.weight_bytes)

    def _take(self, num_bytes: int) -> None:
        self._reserve(num_bytes)
        self._num_reserved += num_bytes
