"""The CPU's share of a model that is otherwise on a card: experts, and perhaps the first layers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sapwood.backends import machine, sizing
from sapwood.backends.offload import Offload, OffloadPlanner, is_asked
from sapwood.backends.stages import Layers, Stage, layer_of, stored_bytes
from sapwood.backends.state_groups import join_pages
from sapwood.core.batch import Chunk, SampledToken
from sapwood.core.errors import BackendError, LoadError
from sapwood.core.ops import Model, trace
from sapwood.core.ops.experts import Experts
from sapwood.core.ops.products import AdapterWeights
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Floats

if TYPE_CHECKING:
    from sapwood.backends.gpu.executor import GpuExecutor

logger = logging.getLogger(__name__)

STEP_TOKENS = 2048  # A CPU gains nothing from a larger step, for which the card would keep room.

RunExperts = Callable[[Floats, list[int]], Floats]


class Host:
    """The CPU's threads and weights. Only this needs the native module."""

    def __init__(self, planner: OffloadPlanner, plan: Offload, options: EngineOptions) -> None:
        from sapwood.backends.cpu.device import start_threads
        from sapwood.backends.cpu.matrices import MatrixLoader

        self.plan = plan
        self.is_idle = True  # Start-up's trials are of the card, and would take a CPU minutes.
        weights = planner.host_weights(plan)
        fits = sizing.fits_in_memory(sum(map(stored_bytes, weights)))
        self._maps = options.load_format == "mmap" or not fits
        if self._maps:  # This refuses weights that can be neither held nor mapped.
            sizing.host_cache_bytes(sum(stored_bytes(x) for x in weights if x.compute), None)
        if not fits and options.load_format != "mmap":
            logger.warning("the CPU's weights do not fit in memory, and will run from their file")
        num_sharing = 1 if options.rank_hosts else options.num_ranks
        threads = options.threads or max(1, machine.default_threads() // num_sharing)
        self._device = start_threads(replace(options, threads=threads))
        self._weights = MatrixLoader(self._device, maps=self._maps)
        self._failure: str | None = None
        self.numerics = f"{plan} on {self._device.instruction_set}"

    def open_experts(self, node: Experts) -> RunExperts | None:
        """None for a layer whose experts are on the card."""
        from sapwood.backends.cpu.experts import CpuExperts

        if layer_of(node) not in range(self.plan.num_expert_layers):
            return None
        try:
            experts = CpuExperts(node, self._device, self._weights)
        except MemoryError:
            raise LoadError("the system refused the memory for the experts") from None
        for file in self._weights.files:
            file.check()
        return lambda rows, ids: (
            rows[:, : node.width].copy() if self.is_idle else experts(rows, ids)
        )

    def open_layers(self, stage: Stage, options: EngineOptions, window_groups: bool) -> Any:
        from sapwood.backends.cpu.executor import CpuExecutor

        cells = "auto" if options.kv_cache_dtype == "auto" else "int8"
        own = replace(options, kv_cache_dtype=cells, load_format="mmap" if self._maps else "auto")
        return CpuExecutor(stage, own, self._device, {}, window_groups=window_groups)

    def check(self) -> None:
        """Fails the backend if a mapped file has changed, before a step's results are used."""
        try:
            for file in self._weights.files if self._maps else ():
                file.check()
        except LoadError as error:
            self._failure = str(error)
        if self._failure:
            raise BackendError(self._failure)


def open_host(model: Model, options: EngineOptions) -> Host | None:
    """For a rank, of which only experts may be on the CPU, and only if a flag says so."""
    if not is_asked(options):
        return None
    planner = OffloadPlanner(Layers(trace(model)), replace(options, n_gpu_layers=None))
    return Host(planner, plan, options) if any(plan := planner.asked()) else None


class SplitExecutor:
    """The first layers on the CPU, and the rest on a card. Each side holds its part of a page."""

    is_in_host_memory = False
    runs_ahead = False  # The CPU needs each token before it can begin.

    def __init__(self, cpu: Any, card: "GpuExecutor") -> None:
        """Allocates the card's cache."""
        self._cpu, self._card = cpu, card
        self.num_pages = min(cpu.num_pages, card.measure_capacity())
        state_pages = max(x.state_layout.state_pages for x in (cpu, card))
        self.state_layout = replace(card.state_layout, state_pages=state_pages)
        card.allocate(self.num_pages, replace(card.wanted_limits, layout=self.state_layout))
        self.page_tokens, self.step_tokens = card.page_tokens, card.step_tokens
        self.page_bytes = cpu.page_bytes + card.page_bytes
        self.ungrouped_page = join_pages([(x.page_bytes, x.ungrouped_page) for x in (cpu, card)])
        self.numerics = repr((cpu.numerics, card.numerics))
        self.num_adapter_slots = card.num_adapter_slots
        self.max_adapter_rank = card.max_adapter_rank
        self._num_cpu_windows = max((x.group for x in cpu.ungrouped_page.layers), default=0)

    def copy_page(self, source: int, target: int) -> None:
        self._cpu.copy_page(source, target)
        self._card.copy_page(source, target)

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], list[memoryview]]:
        first, second = self._cpu.read_pages(page_ids), self._card.read_pages(page_ids)
        return lambda: [memoryview(b"".join(x)) for x in zip(first(), second(), strict=True)]

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None:
        self._cpu.write_pages(page_ids, [page[: self._cpu.page_bytes] for page in pages])
        self._card.write_pages(page_ids, [page[self._cpu.page_bytes :] for page in pages])

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[SampledToken]]:
        return self._card.launch(self._run_first_layers(batch))

    def logits(self, batch: Sequence[Chunk]) -> Floats:
        return self._card.logits(self._run_first_layers(batch))

    def hidden_states(self) -> Callable[[], Floats]:
        return self._card.hidden_states()

    def prepare_adapter(self, weights: AdapterWeights) -> tuple[Any, Any]:
        return self._cpu.prepare_adapter(weights), self._card.prepare_adapter(weights)

    def set_adapter(self, slot: int, prepared: tuple[Any, Any]) -> None:
        self._cpu.set_adapter(slot, prepared[0])
        self._card.set_adapter(slot, prepared[1])

    def check(self) -> None:
        self._cpu.check()
        self._card.check()

    def close(self) -> None:
        self._cpu.close()
        self._card.close()

    def _run_first_layers(self, batch: Sequence[Chunk]) -> list[Chunk]:
        """Returns the batch for the card, which has those layers' results as its embeddings."""
        self._cpu.logits([self._for_cpu(chunk) for chunk in batch])
        rows, chunks = self._cpu.hidden_states()(), []
        for chunk in batch:
            own, rows = rows[: len(chunk.token_ids)], rows[len(chunk.token_ids) :]
            chunks.append(replace(chunk, input_embeddings=[(chunk.start, own)]))
        return chunks

    def _for_cpu(self, chunk: Chunk) -> Chunk:
        """The CPU takes only the groups and the pages of state that its own layers need."""
        size = self._cpu.state_layout.state_pages
        return replace(
            chunk,
            samples=(),
            window_page_ids=chunk.window_page_ids[: self._num_cpu_windows],
            state_in=chunk.state_in[:size],
            num_replayed=chunk.num_replayed if size else 0,
            state_out=[(position, pages[:size]) for position, pages in chunk.state_out if size],
        )
