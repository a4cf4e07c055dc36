"""A model on several ranks, from the engine's side."""

import itertools
import logging
import pickle
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from sapwood.backends import sizing
from sapwood.backends.gpu.matrices.matrix import block_size
from sapwood.backends.gpu.parallel import rank_messages as messages
from sapwood.backends.gpu.parallel.rank_processes import RankProcesses, Rendezvous
from sapwood.backends.gpu.step.packing import PackedBatch, PackingExecutor, StepLimits
from sapwood.backends.offload import OffloadPlanner, report_unused
from sapwood.backends.packing import Ints
from sapwood.backends.sample_packing import PackedSamples
from sapwood.backends.sharding import plan_shards
from sapwood.backends.stages import Layers, Stage, pipeline_stages
from sapwood.backends.state_groups import join_pages
from sapwood.core.errors import BackendError, LoadError
from sapwood.core.ops import Model, trace
from sapwood.core.ops.experts import Experts
from sapwood.core.ops.products import AdapterWeights, adaptable_layers
from sapwood.core.options import EngineOptions
from sapwood.core.state import UngroupedPage
from sapwood.core.weight import Floats

T = TypeVar("T")
logger = logging.getLogger(__name__)


class RankStart(NamedTuple):
    """What a rank is told first. It opens the model's files itself, and reads its own part."""

    rank: int
    reopen: Callable[[], Model]
    options: EngineOptions
    window_groups: bool
    rendezvous: Rendezvous
    log_level: int


class RankReport(NamedTuple):
    """What a rank tells the engine once it has loaded its shard."""

    capacity: int  # In pages.
    step_tokens: int
    weight_bytes: int
    page_bytes: int
    limits: StepLimits
    ungrouped_page: UngroupedPage
    numerics: str


class ParallelExecutor(PackingExecutor):
    """Packs each step once, and sends it to every rank. A page is the ranks' parts, end to end."""

    def __init__(
        self, model: Model, reopen: Callable[[], Model], options: EngineOptions, window_groups: bool
    ) -> None:
        stages, size = _plan(model, options), options.tensor_parallel_size
        self._stage_ranks = [range(i * size, (i + 1) * size) for i in range(len(stages))]
        self._lora_targets = [adaptable_layers(trace(x)).keys() for x in stages]
        self._speaker = self._stage_ranks[-1][:1]
        kind = "pipeline" if len(stages) > 1 else "tensor-parallel"
        self.ranks = ranks = RankProcesses(options.rank_hosts or [""] * options.num_ranks, kind)
        self._results = _Replies(partial(ranks.receive_result, self._speaker[0]))
        self._pages = _Replies(ranks.receive_pages)
        self.close = weakref.finalize(self, self.ranks.stop)
        try:
            common = reopen, options, window_groups, ranks.rendezvous, logger.getEffectiveLevel()
            ranks.start_with([RankStart(i, *common) for i in range(options.num_ranks)])
            reports: list[RankReport] = ranks.gather()
            self.shard_bytes = [x.weight_bytes for x in reports]
            self.max_adapter_rank: int | None = options.max_lora_rank or sizing.USUAL_MAX_RANK
            self._part_edges = [0, *itertools.accumulate(x.page_bytes for x in reports)]
            self.page_bytes = self._part_edges[-1]
            self.ungrouped_page = join_pages([(x.page_bytes, x.ungrouped_page) for x in reports])
            self.numerics = repr(tuple(x.numerics for x in reports))
            self.num_pages = min(x.capacity for x in reports)
            self.step_tokens = min(x.step_tokens for x in reports)
            limits = StepLimits.common([x.limits for x in reports])
            self.state_layout, self.num_adapter_slots = limits.layout, limits.num_adapter_slots
            ranks.start_with([(self.num_pages, limits)] * options.num_ranks)
            ready: list[StepLimits] = ranks.gather()  # A stage may have done without its graphs.
            sizes = max(x.graph_sizes for x in ready)
            self.set_limits(replace(ready[0], graph_sizes=sizes, sampler=ready[-1].sampler))
        except BaseException as error:
            self.close()
            if isinstance(error, BackendError):
                raise LoadError(str(error)) from None
            raise

    def copy_page(self, source: int, target: int) -> None:
        self.ranks.send(messages.CopyPage(source, target))

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        self.ranks.send(messages.ReadPages(list(page_ids)))
        return self._pages.expect()

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        for rank, (start, end) in enumerate(itertools.pairwise(self._part_edges)):
            parts = [page[start:end].tobytes() for page in pages]
            self.ranks.send(messages.WritePages(list(page_ids), parts), to=[rank])

    def run_forward(self, packed: PackedBatch) -> None:
        if packed.input_embeddings is None:
            self.ranks.send(messages.Forward(packed))
            return
        for index, ranks in enumerate(self._stage_ranks):  # Only the first reads an image's rows.
            own = packed._replace(input_embeddings=None) if index else packed
            self.ranks.send(messages.Forward(own), to=ranks)

    def run_sample(self, packed: PackedSamples) -> Callable[[], Ints]:
        self.ranks.send(messages.Sample(packed), to=self._stage_ranks[-1])
        return self._results.expect()

    def read_logits(self) -> Floats:
        self.ranks.send(messages.ReadLogits(), to=self._speaker)
        return self._results.expect()()

    def hidden_states(self) -> Callable[[], Floats]:
        self.ranks.send(messages.ReadHiddenStates(), to=self._speaker)
        return self._results.expect()

    def prepare_adapter(self, weights: AdapterWeights) -> list[bytes]:
        """Copies each stage's weights out of their file, which may change before they are sent."""
        parts = ({k: x for k, x in weights.items() if k in own} for own in self._lora_targets)
        return list(map(pickle.dumps, parts))

    def set_adapter(self, slot: int, prepared: list[bytes]) -> None:
        for ranks, part in zip(self._stage_ranks, prepared, strict=True):
            self.ranks.send(messages.SetAdapter(slot, part), to=ranks)

    def check(self) -> None:
        if self.ranks.died.is_set():
            raise self.ranks.failure()


def _plan(model: Model, options: EngineOptions) -> Sequence[Model]:
    """Returns the stages. A size that cannot work is refused here, before any process starts."""
    graph, size, by_expert = (
        trace(model),
        options.tensor_parallel_size,
        options.enable_expert_parallel,
    )
    if replicated := plan_shards(graph, size, block_size, by_expert)[0].replicated:
        counts = Counter(type(node).__name__ for node in replicated)
        names = ", ".join(f"{name} ({count})" for name, count in counts.items())
        logger.warning("every rank computes these ops whole, with their inputs: %s", names)
    if by_expert and size > 1 and not graph.of_type(Experts):
        logger.warning("--enable-expert-parallel has no effect: the model has no experts")
    if (offload := OffloadPlanner(Layers(graph), options).asked()).num_layers:
        raise LoadError("--n-gpu-layers leaves layers to the CPU only beside one GPU, not several")
    report_unused(options, offload)
    stages = pipeline_stages(model, options.pipeline_parallel_size)
    if shares := [x.layers for x in stages if isinstance(x, Stage)]:
        logger.info("the stages have layers %s", ", ".join(f"{x[0]}-{x[-1]}" for x in shares))
    return stages


class _Replies(Generic[T]):
    """Answers that come in the order of their questions, for any thread to await in any order."""

    def __init__(self, receive: Callable[[], T]) -> None:
        self._receive, self._tickets, self._num_read = receive, itertools.count(), 0
        self._read: dict[int, T] = {}
        self._reading = threading.Lock()

    def expect(self) -> Callable[[], T]:
        ticket = next(self._tickets)

        def collect() -> T:
            with self._reading:
                while ticket not in self._read:
                    self._read[self._num_read] = self._receive()
                    self._num_read += 1
                return self._read.pop(ticket)

        return collect
