"""A model, or one rank's shard of it or of a stage, on one device."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.backends import sizing
from sapwood.backends.gpu.first_start.self_check import GRAPHS, SelfCheck
from sapwood.backends.gpu.first_start.trial import Trial
from sapwood.backends.gpu.kernels.plain import PlainKernels
from sapwood.backends.gpu.lowering import Builder
from sapwood.backends.gpu.matrices.adapters import LoraSlotBuffers
from sapwood.backends.gpu.matrices.matrix import block_size
from sapwood.backends.gpu.matrices.weights import DeviceWeights, Matrices
from sapwood.backends.gpu.offload import Host
from sapwood.backends.gpu.pages import Pages, cell_type
from sapwood.backends.gpu.parallel.group import RankGroup
from sapwood.backends.gpu.platform import CardFullError, CudaPlatform, HostPlatform, Platform
from sapwood.backends.gpu.program import Program
from sapwood.backends.gpu.step.graphs import graph_sizes
from sapwood.backends.gpu.step.packing import PackedBatch, PackingExecutor, StepLimits
from sapwood.backends.gpu.step.runner import ModelRunner
from sapwood.backends.gpu.step.sampler import Sampler
from sapwood.backends.packing import Ints
from sapwood.backends.sample_packing import PackedSamples, SamplerSizes
from sapwood.backends.sharding import plan_shards
from sapwood.backends.stages import Stage, embedding_type, groups_of
from sapwood.core.batch import MAX_SCORED_TOKENS, MAX_SPAN_TOKENS, Chunk, SampleSpec
from sapwood.core.errors import LoadError
from sapwood.core.graph import Graph
from sapwood.core.ops import Model, trace
from sapwood.core.ops.products import AdapterWeights
from sapwood.core.ops.rows import InputEmbeddings
from sapwood.core.options import EngineOptions
from sapwood.core.state import PAGE_TOKENS, StateLayout
from sapwood.core.weight import Floats

logger = logging.getLogger(__name__)

# Models on one device launch their steps in turn, each from a thread of its own.
_launching = threading.Lock()
# For trials: it takes each of the sampler's passes over a row of logits.
DEMANDING_SAMPLE = SampleSpec(num_logprobs=1, allowed=b"\x01", history=[0], temperature=1)


class GpuExecutor(PackingExecutor):
    """An `Executor`, once `allocate` is called. Ranks must first agree on its arguments."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        window_groups: bool = False,
        rank: int = 0,
        shared_matrices: Matrices | None = None,
        *,
        process_group: Any = None,
        card: int = 0,
        host: Host | None = None,
    ) -> None:
        """`rank` is within its stage. `host` runs the experts that are not on the card."""
        self.num_pages = self.num_adapter_slots = 0
        self._model, self._options, self._host = model, options, host
        self._platform = open_platform(options, card, 0 if host else model.weight_bytes)
        self.step_tokens = options.max_num_batched_tokens or self._platform.step_tokens
        self._logits: Tensor | None = None  # Of the last forward pass, as are the hidden states.
        self.last_hidden_states: Tensor | None = None

        graph = trace(model)
        stored = embedding_type(model, graph) or "BF16"
        stored = "F16" if model.is_encoder and stored == "F32" else stored  # FP16 has more digits.
        is_auto = options.dtype == "auto"
        dtype = self._platform.default_dtype(stored) if is_auto else getattr(torch, options.dtype)
        if dtype == torch.float16 and model.overflows_float16:
            if not is_auto:
                raise LoadError("this model's activations overflow --dtype float16")
            wider = self._platform.default_dtype("BF16")
            dtype = torch.float32 if wider == dtype else wider
        self._kernels = _open_kernels(options, self._platform, dtype)
        group = RankGroup(rank, options.tensor_parallel_size, options.deterministic, process_group)
        by_expert = options.enable_expert_parallel
        shards = plan_shards(graph, group.size, block_size, by_expert)[rank]
        split = [f"layers {model.layers}"] if isinstance(model, Stage) else []
        split += ["whole experts"] * bool(shards.experts) + ([host.numerics] if host else [])
        self.self_check = SelfCheck(
            self._kernels, graph, options, dtype, self._platform, group, split
        )
        logger.info("%s kernels on %s, in %s", options.backend, self._platform.name, dtype)
        cells = cell_type(options.kv_cache_dtype, dtype)
        settings = options.backend, options.deterministic, group.size
        self.numerics = " ".join([f"{self._platform.name} {dtype} {cells} {settings}", *split])
        self._pages = Pages(cells, self._platform.device, is_encoder=model.is_encoder)
        self.max_adapter_rank: int | None = options.max_lora_rank or sizing.USUAL_MAX_RANK
        self._adapters = LoraSlotBuffers(self.max_adapter_rank, dtype, self._platform.device)
        self.weights = DeviceWeights(
            dtype,
            self._platform.device,
            self._adapters if options.enable_lora else None,
            {} if shared_matrices is None else shared_matrices,
        )
        groups = groups_of(model, graph, window_groups)
        with self._fitting("the model"):
            parts = self._kernels, group, self.weights, self._pages, self._platform, host
            self.program = Program(Builder(graph, shards, groups, *parts))
            # Running ahead of a pass that waits for the CPU would only hold its tokens back.
            self.runs_ahead = not self.program.waits
            if options.enable_lora:
                sizes = max(1, self._adapters.slot_bytes), self._platform.free_bytes()
                self.num_adapter_slots = sizing.count_adapter_slots(
                    options.max_loras_per_batch, *sizes
                )
                self._adapters.allocate(self.num_adapter_slots)
            self.state_layout = StateLayout(groups.windows, self._pages.state_pages)
            self.wanted_limits = self._choose_limits(graph)
            self._sampler = Sampler(self._kernels, self._platform, self.wanted_limits.sampler)
        self.page_bytes, self.ungrouped_page = self._pages.page_bytes, self._pages.ungrouped_page
        self._start_runner(replace(self.wanted_limits, table_pages=0, graph_sizes=()))
        bounds = self.state_layout, self.step_tokens, self.wanted_limits.max_sequences
        self._trial = Trial(model, graph, *bounds, self._adapters.stacks.values())
        if self.self_check.is_on:
            with self._fitting("the first start's check of the kernels"):
                self._pages.allocate(self._trial.num_pages)
                self._pages.poison()  # A kernel that gives an unused slot a weight of 0 must fail.
                self.self_check.check_kernels(self._trial, self)
            self.numerics += "".join(f" no {x}" for x in sorted(self.self_check.failures))
            self.wanted_limits = self._choose_limits(graph)

    def measure_capacity(self) -> int:
        """How many pages fit beside the largest step."""
        self._pages.allocate(1)  # Every token of that step lands on this one page.
        limits = self.wanted_limits
        num_samples = self.step_tokens  # An encoder may give a row for every token.
        if not self._model.is_encoder:
            num_samples = min(limits.max_sequences + MAX_SCORED_TOKENS, num_samples)
        batch = [self._trial_chunk(self.step_tokens, [DEMANDING_SAMPLE] * num_samples)]
        logits_bytes = 6 * max(limits.graph_sizes, default=0) * limits.sampler.vocab_size
        reserved_bytes = logits_bytes + 4 * limits.new_tables().num_words
        with self._fitting("a step of --max-num-batched-tokens"):
            cache_bytes = self._platform.cache_bytes(lambda: self.run_trial(batch), reserved_bytes)
        return sizing.count_pages(cache_bytes, self.page_bytes)

    def allocate(self, num_pages: int, limits: StepLimits | None = None) -> None:
        """`limits` are what the ranks' `wanted_limits` have in common."""
        self.num_pages, own = num_pages, self.wanted_limits
        limits = replace(
            limits or own,
            sampler=own.sampler,
            graph_sizes=own.graph_sizes,
            embedding_width=own.embedding_width,
        )
        piecewise_rows = min(self._platform.piecewise_rows, self.step_tokens) * self._has_graphs
        with self._fitting("the KV cache", "; see --gpu-memory-utilization"):
            self._pages.allocate(num_pages)
            self._start_runner(limits.within(num_pages), piecewise_rows)
            is_checked = self.self_check.is_on and self._has_graphs and self._trial.fit(num_pages)
            if is_checked and not self.self_check.check_graphs(self._trial, self):
                self.drop_graphs()
            if self._platform.device.type != "cpu":
                self.warm_up()
            self._platform.hold_step_memory()
        if self._host:
            self._host.is_idle = False
        cache_bytes = num_pages * self.page_bytes
        sizing.log_sizes(self.weights.num_bytes, cache_bytes, num_pages * PAGE_TOKENS)

    def warm_up(self) -> None:
        """Captures every graph and compiles the kernels, so that no request waits for that."""
        graphs, pieces = self.runner.graphs, self.runner.pieces
        with _launching:
            if graphs:
                graphs.capture_all()
        for num_tokens in reversed(pieces.sizes) if pieces else ():
            self.run_trial([self._trial_chunk(num_tokens, [SampleSpec()])])
        for num_tokens in (1, 2, 24, 100, 2000):
            for spec in (SampleSpec(), DEMANDING_SAMPLE, replace(DEMANDING_SAMPLE, bias=[(0, 1)])):
                self.run_trial([self._trial_chunk(min(num_tokens, self.step_tokens), [spec])])

    def run_trial(self, batch: Sequence[Chunk]) -> None:
        """Runs a step to its end. It takes the path of a mixed batch, however short it is."""
        self.run_forward(self.pack(batch, may_pad=False))
        if self._model.is_encoder:  # Its rows are vectors or scores, which nobody samples.
            self.read_logits()
        else:
            self.sample([spec for chunk in batch for spec in chunk.samples])()
        self._logits = self.last_hidden_states = None

    def drop_graphs(self) -> None:
        """Runs every later step eagerly. Either all ranks do this, or none."""
        self.runner.graphs = self.runner.pieces = None  # Their memory goes now.
        self._start_runner(replace(self.limits, graph_sizes=()))

    def copy_page(self, source: int, target: int) -> None:
        if source != target:
            self._pages[target].copy_(self._pages[source])

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        wait = self._platform.download(self._pages.gather(page_ids))
        return lambda: [page.data.cast("B") for page in wait()]

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        words = self._platform.upload(np.stack([np.frombuffer(page, np.int32) for page in pages]))
        for page_id, page in zip(page_ids, words, strict=True):
            self._pages[page_id].copy_(page)

    def run_forward(
        self, packed: PackedBatch, *, received: Tensor | None = None, eager: bool = False
    ) -> None:
        self._logits = self.last_hidden_states = None  # So that this pass can use their memory.
        with _launching:
            self._logits, self.last_hidden_states = self.runner.run(packed, received, eager=eager)
        if self._host:
            self._host.check()

    def run_sample(self, packed: PackedSamples) -> Callable[[], Ints]:
        assert self._logits is not None
        with _launching:
            return self._sampler.sample(self._logits, packed)

    def read_logits(self) -> Floats:
        assert self._logits is not None
        return self._logits.float().cpu().numpy().copy()

    def logits(self, batch: Sequence[Chunk], *, eager: bool = False) -> Floats:
        """With `eager` it uses no graph, though it pads the batch as a graph would."""
        with self._sending():
            self.run_forward(self.pack(batch), eager=eager)
        return self.read_logits()

    def hidden_states(self) -> Callable[[], Floats]:
        assert self.last_hidden_states is not None
        wait = self._platform.download(self.last_hidden_states.clone().view(torch.int32))
        return lambda: wait().view(np.float32)

    def prepare_adapter(self, weights: AdapterWeights) -> tuple[Tensor, int]:
        return self._adapters.prepare(weights)

    def set_adapter(self, slot: int, prepared: tuple[Tensor, int]) -> None:
        self._adapters.set(slot, prepared)

    def check(self) -> None:
        self._platform.check()
        if self._host:
            self._host.check()

    def close(self) -> None:
        self.runner.graphs = self.runner.pieces = self._logits = self.last_hidden_states = None
        self._host = None
        self.program.release()
        self.weights.release()
        self._pages.allocate(0)

    @property
    def _has_graphs(self) -> bool:
        can_capture = self._kernels.can_capture or self._options.device == "cpu"
        can_capture &= GRAPHS not in self.self_check.failures
        return can_capture and not self._options.enforce_eager

    def _choose_limits(self, graph: Graph) -> StepLimits:
        options, model, tile_tokens = self._options, self._model, self.program.tile_tokens
        max_sequences = min(options.max_num_seqs, self.step_tokens)
        max_samples = min(max_sequences + MAX_SCORED_TOKENS, self.step_tokens)
        max_chosen = max_samples if options.speculates else max_sequences
        decodes = self._has_graphs and not model.is_encoder and not self.program.waits
        given = (node.width for node in graph.of_type(InputEmbeddings) if not node.inputs)
        return StepLimits(
            SamplerSizes(graph.result.width, max_samples + MAX_SPAN_TOKENS, max_chosen),
            self.state_layout,
            max_sequences,
            table_pages=-(-(options.max_model_len or model.context_length) // PAGE_TOKENS),
            tile_tokens=tile_tokens,
            # Reading a shared prefix once changes the order of a sum.
            shares_prefixes=tile_tokens > 1 and not options.deterministic,
            num_adapter_slots=self.num_adapter_slots,
            graph_sizes=graph_sizes(max_chosen) if decodes else (),
            embedding_width=next(given, 0),
        )

    def _start_runner(self, limits: StepLimits, piecewise_rows: int = 0) -> None:
        self.set_limits(limits)
        resolve = self._sampler.resolve
        self.runner = ModelRunner(self.program, self._platform, resolve, limits, piecewise_rows)

    def _trial_chunk(self, num_tokens: int, samples: list[SampleSpec]) -> Chunk:
        """A chunk that touches only page 0."""
        table = [0] * (num_tokens // PAGE_TOKENS + 1)
        windows = [table] * len(self.state_layout.windows)
        chunk = Chunk([0] * num_tokens, 0, table, samples, window_page_ids=windows)
        if isinstance(self._model, Stage) and (width := self._model.input_width):
            chunk.input_embeddings = [(0, np.zeros((num_tokens, width), np.float32))]
        return chunk

    @contextmanager
    def _fitting(self, what: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise CardFullError(
                f"{what} is too large for the memory of {self._platform.name}{advice}"
            ) from None


def open_platform(options: EngineOptions, card: int, weight_bytes: int) -> Platform:
    return (CudaPlatform if options.device == "cuda" else HostPlatform)(options, card, weight_bytes)


def _open_kernels(options: EngineOptions, platform: Platform, dtype: torch.dtype) -> PlainKernels:
    if options.backend == "torch":
        return PlainKernels()
    if options.device == "cpu":
        if dtype == torch.bfloat16:
            raise LoadError("Triton's interpreter multiplies bfloat16 wrongly: use another --dtype")
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when Triton is first imported.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Its default is due to change.
    # With these, a pool of over 2 GiB would get other kernels than the self-check's small one.
    os.environ.setdefault("AMDGCN_USE_BUFFER_OPS", "0")
    from sapwood.backends.gpu.kernels.fused import FusedKernels

    return FusedKernels(
        invariant=options.deterministic,
        num_processors=platform.num_processors,
        capability=platform.capability,
    )
