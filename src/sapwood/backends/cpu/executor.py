"""Loads a model onto the CPU, sizes its KV cache, and runs a step as one native call."""

import logging
from collections.abc import Callable, Sequence

from sapwood.backends import machine, sizing
from sapwood.backends.cpu import _native
from sapwood.backends.cpu.lowering import lower
from sapwood.backends.cpu.matrices import Matrices, MatrixLoader
from sapwood.backends.cpu.pages import state_layout, ungrouped_page
from sapwood.backends.cpu.passages import join_refusal, key_frequencies
from sapwood.backends.stages import groups_of
from sapwood.core.batch import Chunk, SampledToken
from sapwood.core.errors import BackendError, LoadError
from sapwood.core.graph import Graph
from sapwood.core.ops import Model, trace
from sapwood.core.ops.products import AdapterWeights, adaptable_layers
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Floats

logger = logging.getLogger(__name__)


class CpuExecutor:
    """The `Executor` for the native kernels. A step is done when `launch` returns."""

    page_tokens = _native.PAGE_TOKENS
    is_in_host_memory = True
    runs_ahead = False  # Planning would only take a core from the kernels.

    max_adapter_rank: int | None = None

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        device: _native.Device,
        shared_matrices: Matrices,
        *,
        cache_tokens: int | None = None,
        window_groups: bool = False,
    ) -> None:
        self.step_tokens = options.max_num_batched_tokens or sizing.CPU_STEP_TOKENS
        maps = options.load_format == "mmap" or not sizing.fits_in_memory(model.weight_bytes)
        held_bytes = model.converted_bytes if maps else model.weight_bytes
        cache_bytes = sizing.host_cache_bytes(held_bytes, options.kv_cache_memory_bytes)
        if maps and options.load_format != "mmap":
            logger.warning("the weights do not fit in memory, and will run from their file, slowly")
        graph, weights = trace(model), MatrixLoader(device, shared_matrices, maps=maps)
        is_int8 = options.kv_cache_dtype == "int8"
        self._program = _native.Program(device, is_int8, model.is_encoder)
        self._lora_targets = weights.lora_targets
        groups = groups_of(model, graph, window_groups)
        self.ungrouped_page = ungrouped_page(graph, groups, is_int8)
        try:
            lower(graph, self._program, weights, groups)
            self.state_layout = state_layout(self._program, groups)
            self.page_bytes = self._program.page_bytes()
            self.num_pages = sizing.count_pages(cache_bytes, self.page_bytes)
            if cache_tokens is not None:
                self.num_pages = sizing.pages_beside(cache_tokens, self.page_tokens, self.num_pages)
            self._program.allocate_pages(self.num_pages)
        except MemoryError:
            raise LoadError("the system refused the memory for the model and its cache") from None
        self.join_refusal = join_refusal(graph, self.state_layout)
        self._key_frequencies = key_frequencies(graph)
        arithmetic = device.instruction_set
        if arithmetic == "neon_i8mm" and "BF16" not in weights.dtypes:
            arithmetic = "neon"  # The bits are the same, so each reads the other's stored pages.
        self.numerics = f"native {arithmetic} {options.kv_cache_dtype}"
        for file in weights.files:
            file.check()
        self._mapped_files = weights.files if maps else set()
        self._failure: str | None = None
        self.num_adapter_slots = _count_slots(graph, options) if options.enable_lora else 0
        cache_bytes = self.num_pages * self.page_bytes
        sizing.log_sizes(model.weight_bytes, cache_bytes, self.num_pages * self.page_tokens)

    def copy_page(self, source: int, target: int) -> None:
        self._program.copy_page(source, target)

    def move_kv(
        self, source: Sequence[int], start: int, target: Sequence[int], new_start: int, count: int
    ) -> None:
        self._program.move_kv(self._key_frequencies, source, start, target, new_start, count)

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        pages = [memoryview(self._program.read_page(page_id)) for page_id in page_ids]
        return lambda: pages

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        for page_id, page in zip(page_ids, pages, strict=True):
            self._program.write_page(page_id, page)

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[SampledToken]]:
        results = [SampledToken(*row) for row in self._program.step(batch)]
        self._check_files()
        return lambda: results

    def logits(self, batch: Sequence[Chunk]) -> Floats:
        rows = self._program.forward(batch)
        self._check_files()
        return rows

    def hidden_states(self) -> Callable[[], Floats]:
        rows = self._program.read_hidden_states()
        return lambda: rows

    def prepare_adapter(self, weights: AdapterWeights) -> _native.Adapter:
        types = _native.LoraDtype
        in_order = [
            (matrix, weights[target])
            for target, matrix in self._lora_targets.items()
            if target in weights
        ]
        return _native.Adapter(
            [(matrix, types[x.dtype], x.scale, x.a, x.b) for matrix, x in in_order]
        )

    def set_adapter(self, slot: int, prepared: _native.Adapter) -> None:
        self._program.set_adapter(slot, prepared)

    def check(self) -> None:
        if self._failure:
            raise BackendError(self._failure)

    def close(self) -> None:
        """The threads and the memory go with this object."""

    def _check_files(self) -> None:
        """Fails the backend if a mapped file has changed, before the step's results are used."""
        try:
            for file in self._mapped_files:
                file.check()
        except LoadError as error:
            self._failure = str(error)
        self.check()


def _count_slots(graph: Graph, options: EngineOptions) -> int:
    """How many adapters may be loaded at once. A slot takes memory only once it is used."""
    sides = sum(sum(layer.weight.shape) for layer in adaptable_layers(graph).values())
    slot_bytes = 4 * sides * (options.max_lora_rank or sizing.USUAL_MAX_RANK)
    spare = machine.available_bytes()
    return sizing.count_adapter_slots(options.max_loras_per_batch, slot_bytes, spare)
