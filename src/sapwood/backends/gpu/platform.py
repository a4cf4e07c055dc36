"""All that differs between a GPU and a CPU standing in for one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sapwood.backends import machine, sizing
from sapwood.backends.packing import Ints
from sapwood.core.errors import BackendError, LoadError, first_line
from sapwood.core.options import EngineOptions

# Room for CUDA graphs and their activations, which come after the cache is sized.
GRAPH_BYTES = 512 << 20
# Left free on a card that others share, for the libraries' workspaces and for fragmentation.
MARGIN_BYTES = 512 << 20


class CardFullError(LoadError):
    """A model needs more of a card's memory than it can have."""


class HostPlatform:
    """The CPU, standing in for a GPU so that this backend can be tested without one."""

    step_tokens = sizing.CPU_STEP_TOKENS
    num_processors = 4  # Enough that small batches take the kernels' split paths.
    name = "the CPU"
    capability = 0
    piecewise_rows = 0  # Padding would only slow it down.

    def __init__(self, options: EngineOptions, rank: int, weight_bytes: int) -> None:
        self.device = torch.device("cpu")
        size, asked = options.num_ranks, options.kv_cache_memory_bytes
        self._cache_bytes = sizing.host_cache_bytes(weight_bytes, asked and asked * size) // size
        torch.set_num_threads(max(1, (options.threads or machine.default_threads()) // size))

    def default_dtype(self, stored: str) -> torch.dtype:
        return torch.float32

    def upload(self, words: Ints) -> Tensor:
        return torch.from_numpy(words)

    def download(self, tensor: Tensor) -> Callable[[], Ints]:
        """Starts the copy, and returns a way to wait for it."""
        return tensor.numpy

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a way to do `work` again. A card does it once before it records it."""
        return work

    def check(self) -> None:
        """An error on a CPU does not outlast its call."""

    def room_bytes(self) -> int | None:
        """How much of the card a model that is yet to be loaded may take. None for any amount."""
        return None

    def free_bytes(self) -> int:
        return 0  # As a stand-in, it takes no more than it must.

    def cache_bytes(self, largest_step: Callable[[], object], reserved_bytes: int) -> int:
        return self._cache_bytes

    def hold_step_memory(self) -> None:
        """Host memory is taken only as it is used."""


class CudaPlatform:
    """An NVIDIA or AMD card: PyTorch calls both `cuda`."""

    step_tokens = sizing.GPU_STEP_TOKENS
    # Mixed batches of up to this many tokens run as pieces of graphs. For larger ones the device
    # takes longer over a kernel than the host takes to launch it.
    piecewise_rows = 1024
    # What each open model's largest step takes. This process's models launch their steps in turn
    # and share PyTorch's free blocks, so together they need only the most of these.
    _step_bytes: ClassVar["WeakKeyDictionary[CudaPlatform, int]"] = WeakKeyDictionary()

    def __init__(self, options: EngineOptions, rank: int, weight_bytes: int) -> None:
        self.device = torch.device("cuda", rank)
        torch.cuda.set_device(self.device)
        properties = torch.cuda.get_device_properties(self.device)
        self.name, self.num_processors = properties.name, properties.multi_processor_count
        self.capability = 0 if torch.version.hip else 10 * properties.major + properties.minor
        self._options = options
        gc.collect()  # An earlier model's memory must not count as another program's.
        torch.cuda.empty_cache()
        self._free_at_start, self._total = torch.cuda.mem_get_info(self.device)
        self._has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # By default cuBLAS may add up the parts of a split sum in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        if options.dtype == "bfloat16" and not self._has_bfloat16:
            raise LoadError(f"{self.name} has no bfloat16: use --dtype float16")

    def default_dtype(self, stored: str) -> torch.dtype:
        return torch.bfloat16 if self._has_bfloat16 and stored != "F16" else torch.float16

    def upload(self, words: Ints) -> Tensor:
        # PyTorch reuses pinned memory only once the copy from it is done.
        return torch.from_numpy(words).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Ints]:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> Ints:
            # In a thread that has chosen no card, CUDA would open a context on the first one.
            torch.cuda.set_device(self.device)
            done.synchronize()
            return host.numpy()

        return wait

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # Compiles the kernels, which cannot happen during a capture.
        graph = torch.cuda.CUDAGraph()
        with (
            _paused_garbage_collector(),
            # After a capture that fails, PyTorch would leave this thread on the capture's stream.
            torch.cuda.stream(torch.cuda.current_stream(self.device)),
            # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
            torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"),
        ):
            work()
        return graph.replay

    def check(self) -> None:
        """After a fault on the device, every later call fails too."""
        try:
            # A wait for the whole device is an error while another model's thread captures.
            torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError as error:
            raise BackendError(first_line(error)) from error

    def room_bytes(self) -> int:
        if self._options.kv_cache_memory_bytes:  # That takes the place of a share.
            return self._free_at_start
        share = int(self._total * self._options.gpu_memory_utilization)
        return min(self._free_at_start - MARGIN_BYTES, share)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def cache_bytes(self, largest_step: Callable[[], object], reserved_bytes: int) -> int:
        """What is left of our share of the memory after the weights and the largest step."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        largest_step()
        peak = torch.cuda.max_memory_reserved(self.device)
        torch.cuda.empty_cache()
        self._step_bytes[self] = peak - torch.cuda.memory_reserved(self.device)
        working = max(self._step_bytes.values()) + reserved_bytes
        working += 0 if self._options.enforce_eager else GRAPH_BYTES
        free, _ = torch.cuda.mem_get_info(self.device)
        try:
            if asked := sizing.granted(self._options.kv_cache_memory_bytes, free - working):
                return asked
        except LoadError as error:
            raise CardFullError(str(error)) from None
        allowed, needed = self.room_bytes(), self._free_at_start - free + working
        if needed >= allowed:
            raise CardFullError(
                f"the model is too large for {self.name}: it needs {sizing.size(needed)} before "
                f"any KV cache, and may use {sizing.size(allowed)} (see --gpu-memory-utilization)"
            )
        return allowed - needed

    def hold_step_memory(self) -> None:
        """Leaves PyTorch with a free block for the largest step, which no other process can take.

        Without it, a generator's process would count an idle embedder's working memory as free.
        """
        torch.cuda.empty_cache()
        num_bytes = max(self._step_bytes.values(), default=0)
        torch.empty(num_bytes, dtype=torch.uint8, device=self.device)


@contextmanager
def _paused_garbage_collector() -> Iterator[None]:
    """Freeing an old graph or a Triton kernel during a capture would invalidate that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Platform = HostPlatform | CudaPlatform
