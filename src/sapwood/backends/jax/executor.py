"""A model on a mesh: its cache, its compiled steps and its sampler."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from sapwood.backends import sizing
from sapwood.backends.jax.program import Bucket, LoadedParameters, Program
from sapwood.backends.jax.sampler import Sampler
from sapwood.backends.jax.target import PIECE_ENTRIES, Compiled, Target, in_pieces, set_rows, zeros
from sapwood.backends.sample_packing import SamplerSizes
from sapwood.backends.tables import ResidentTables
from sapwood.core.batch import Chunk, SampledToken, SampleSpec
from sapwood.core.errors import BackendError, LoadError
from sapwood.core.ops import Model
from sapwood.core.ops.products import AdapterWeights
from sapwood.core.options import EngineOptions
from sapwood.core.state import PAGE_TOKENS
from sapwood.core.weight import Floats

logger = logging.getLogger(__name__)

CPU_CACHE_BYTES = 1 << 30  # By default, at most: XLA takes all of an array's memory at once.
COPIED_PAGES = 8  # In one copy to or from the host.
SAMPLER_COPIES = 16  # Room for this many copies of a block of logits, which the filters sort.


class JaxExecutor:
    """An `OverlappingExecutor`. JAX runs each program while its caller goes on."""

    page_tokens = PAGE_TOKENS
    runs_ahead = True
    num_adapter_slots = 0
    max_adapter_rank: int | None = None

    steps: dict[Bucket, Any]
    _pool: Any
    _tables: Array
    _host_tables: ResidentTables
    _change_tables: Compiled

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        target: Target,
        shared: LoadedParameters,
        window_groups: bool,
        cache_tokens: int | None,
    ) -> None:
        self.program = program = Program(model, options, target, window_groups)
        pages, kind = program.pages, target.devices[0].device_kind
        self.step_tokens, self.is_in_host_memory = program.step_tokens, not target.is_tpu
        self.state_layout, self.ungrouped_page = pages.state_layout, pages.ungrouped_page
        self.page_bytes = target.size * pages.rank_page_bytes
        self.numerics = (
            f"jax {jax.__version__} {target.size} {kind} {target.dtype} {pages.cell_dtype}"
        )
        logger.info("JAX on %d %s, in %s", target.size, kind, target.dtype)

        weight_bytes, asked = target.size * program.rank_weight_bytes, options.kv_cache_memory_bytes
        if is_on_host := target.memory() is None:
            spare = sizing.host_cache_bytes(weight_bytes, asked and asked * target.size)
            cache_bytes = asked or min(spare, CPU_CACHE_BYTES) // target.size
        self._loaded = program.load(shared)
        self._parameters = [x.arrays for x in self._loaded]
        max_samples = program.buckets[-1].num_outputs
        max_chosen = max_samples if options.speculates else program.max_sequences
        sizes = SamplerSizes(program.graph.result.width, max_samples, max_chosen)
        self._sampler = None if model.is_encoder else Sampler(target, sizes, program.block_rows)
        self._last_tokens = zeros(target.abstract(max_samples))
        self._no_embeddings = {
            x: jax.tree.map(zeros, program.abstract_embeddings(x)) for x in program.buckets
        }
        if not is_on_host:
            cache_bytes = self._measure_cache_bytes(options)
        self.num_pages = sizing.count_pages(cache_bytes, pages.rank_page_bytes)
        if cache_tokens is not None:
            self.num_pages = sizing.pages_beside(cache_tokens, PAGE_TOKENS, self.num_pages)
        self._allocate_and_compile()
        self._logits: list[Array] = []  # Of the last forward pass, as are the hidden states.
        self._hidden_states: tuple[Array | None, int] = None, 0
        sizing.log_sizes(
            weight_bytes, self.num_pages * self.page_bytes, self.num_pages * PAGE_TOKENS
        )

    def forward(self, batch: Sequence[Chunk]) -> None:
        program, batch = self.program, [x for x in batch if len(x.token_ids)]
        num_tokens = sum(len(x.token_ids) for x in batch)
        num_outputs = sum(len(x.samples) for x in batch)
        fitting = (x for x in program.buckets if x[0] >= num_tokens and x[1] >= num_outputs)
        if (bucket := next(fitting, None)) is None:
            raise ValueError(f"no bucket has {num_tokens} tokens and {num_outputs} samples")
        try:
            packed = program.pack(batch, bucket, self._host_tables)
            words, changes = packed.split_last(packed.words)
            for piece in in_pieces(PIECE_ENTRIES, *changes.reshape(2, -1)):
                self._tables = self._change_tables(self._tables, *piece)
        except BaseException:
            self._host_tables = program.new_tables(self.num_pages)  # The device's may now differ.
            raise
        inputs = self._tables, words, self._last_tokens, self._embeddings(batch, bucket)
        self._pool, self._logits, states = self.steps[bucket](self._pool, self._parameters, *inputs)
        is_per_output = program.hidden_states and program.hidden_states.is_per_output
        self._hidden_states = states, num_outputs if is_per_output else num_tokens

    def sample(self, specs: Sequence[SampleSpec]) -> Callable[[], list[SampledToken]]:
        assert self._sampler
        wait, self._last_tokens = self._sampler.sample(self._logits, specs, self._last_tokens)
        return wait

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[SampledToken]]:
        self.forward(batch)
        return self.sample([spec for chunk in batch for spec in chunk.samples])

    def logits(self, batch: Sequence[Chunk]) -> Floats:
        self.forward(batch)
        count, block_rows = sum(len(x.samples) for x in batch), len(self._logits[0])
        return np.concatenate(self._logits[: count // block_rows + 1])[:count]

    def hidden_states(self) -> Callable[[], Floats]:
        states, count = self._hidden_states
        assert states is not None
        states.copy_to_host_async()
        return lambda: np.asarray(states)[:count]

    def copy_page(self, source: int, target: int) -> None:
        self._pool = self._copy(self._pool, np.array([source, target], np.int32))

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        count, pieces = len(page_ids), in_pieces(COPIED_PAGES, np.array(page_ids, np.int32))
        copies = [self._read(self._pool, ids) for [ids] in pieces]
        for copy in copies:
            copy.copy_to_host_async()

        def wait() -> list[memoryview]:
            arrays = (np.ascontiguousarray(x).view(np.uint8).reshape(len(x), -1) for x in copies)
            return [page.data for array in arrays for page in array][:count]

        return wait

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        cells = np.array([np.frombuffer(page, self._pool.dtype) for page in pages])
        cells = cells.reshape(len(pages), self.program.pages.page_units, *self._pool.shape[1:])
        for piece in in_pieces(COPIED_PAGES, np.array(page_ids, np.int32), cells):
            self._pool = self._write(self._pool, *piece)

    def prepare_adapter(self, weights: AdapterWeights) -> Any:
        raise LoadError("the jax backend does not support LoRA adapters")

    def set_adapter(self, slot: int, prepared: Any) -> None:
        raise LoadError("the jax backend does not support LoRA adapters")

    def check(self) -> None:
        if self._pool.is_deleted():
            raise BackendError("a step failed, and the KV cache that it had been given is lost")

    def close(self) -> None:
        self._pool.delete()
        self._loaded, self._parameters, self._logits, self._sampler = [], [], [], None

    def _measure_cache_bytes(self, options: EngineOptions) -> int:
        """What each device has left after the weights, the largest step and the sampler."""
        program, memory = self.program, self.program.target.memory()
        step: Any = program.trace(program.buckets[-1], 1).lower().compile().memory_analysis()
        assert memory
        # One step's logits are still there when the next is launched.
        needed = memory["bytes_in_use"] + step.temp_size_in_bytes + 2 * step.output_size_in_bytes
        needed += SAMPLER_COPIES * 4 * program.block_rows * program.graph.result.width
        allowed = int(memory["bytes_limit"] * options.gpu_memory_utilization)
        if asked := sizing.granted(options.kv_cache_memory_bytes, memory["bytes_limit"] - needed):
            return asked
        if needed >= allowed:
            raise LoadError(
                f"the model is too large for the TPU: it needs {sizing.size(needed)} before any KV "
                f"cache, and may use {sizing.size(allowed)} (see --gpu-memory-utilization)"
            )
        return int(allowed - needed)

    def _allocate_and_compile(self) -> None:
        program, target, began = self.program, self.program.target, time.perf_counter()
        pool, tables = (
            program.abstract_pool(self.num_pages),
            program.abstract_tables(self.num_pages),
        )
        self._pool, self._tables = zeros(pool), zeros(tables)
        self._host_tables = program.new_tables(self.num_pages)
        self.steps = {
            x: program.trace(x, self.num_pages).lower().compile() for x in program.buckets
        }
        entries, ids = target.abstract(PIECE_ENTRIES), target.abstract(COPIED_PAGES)
        self._change_tables = target.compile(set_rows, tables, entries, entries, donate=0)
        size, axes = program.pages.page_units, (None, *pool.sharding.spec)
        pages = target.abstract(COPIED_PAGES, size, *pool.shape[1:], dtype=pool.dtype, axes=axes)
        changing = partial(target.compile, donate=0, result=pool.sharding)
        self._read = target.compile(partial(_read, size), pool, ids, result=pages.sharding)
        self._write = changing(partial(_write, size), pool, ids, pages)
        self._copy = changing(partial(_copy, size), pool, target.abstract(2))
        sizes = ", ".join(str(x.num_tokens) for x in program.buckets)
        logger.info("compiled steps of %s tokens in %.1f s", sizes, time.perf_counter() - began)

    def _embeddings(self, batch: Sequence[Chunk], bucket: Bucket) -> Any:
        none = self._no_embeddings[bucket]
        if none is None or not any(x.input_embeddings for x in batch):
            return none
        (is_given, given), first = (np.zeros(x.shape, x.dtype) for x in none), 0
        for chunk in batch:
            for position, rows in chunk.input_embeddings:
                row = first + position - chunk.start
                is_given[row : row + len(rows)], given[row : row + len(rows)] = True, rows
            first += len(chunk.token_ids)
        return is_given, given


def _units(page_units: int, pool: Array, page_ids: Array) -> Array:
    """A padding page's units lie just past the pool's end."""
    return page_ids.clip(max=len(pool) // page_units)[:, None] * page_units + np.arange(page_units)


def _read(page_units: int, pool: Array, page_ids: Array) -> Array:
    return pool.at[_units(page_units, pool, page_ids)].get(mode="clip")


def _write(page_units: int, pool: Array, page_ids: Array, pages: Array) -> Array:
    return set_rows(pool, _units(page_units, pool, page_ids), pages)


def _copy(page_units: int, pool: Array, pair: Array) -> Array:
    return _write(page_units, pool, pair[1:], _read(page_units, pool, pair[:1]))
