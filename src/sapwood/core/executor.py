"""What the engine asks of a backend that has loaded a model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sapwood.core.batch import Chunk, SampledToken, SampleSpec
from sapwood.core.ops.products import AdapterWeights
from sapwood.core.state import StateLayout, UngroupedPage
from sapwood.core.weight import Floats


class Executor(Protocol):
    """A model that a backend has loaded, with its KV cache. Work happens in the order given."""

    page_tokens: int
    page_bytes: int
    num_pages: int
    state_layout: StateLayout
    ungrouped_page: UngroupedPage
    is_in_host_memory: bool
    numerics: str  # Names all that decides the results' bits, besides the model.
    step_tokens: int  # The most tokens in one batch.
    runs_ahead: bool  # Whether it is an `OverlappingExecutor`.
    num_adapter_slots: int
    max_adapter_rank: int | None

    def copy_page(self, source: int, target: int) -> None: ...

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], Sequence[memoryview]]:
        """Starts a copy, and returns a way for any thread to wait for it."""

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None: ...

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[SampledToken]]:
        """Returns a way to wait for each sampled token. Running a chunk twice is harmless."""

    def logits(self, batch: Sequence[Chunk]) -> Floats:
        """Runs a batch without sampling: the model's result, with a row for each sample."""

    def hidden_states(self) -> Callable[[], Floats]:
        """Returns a way to wait for the last launch's `Ops.hidden_states`."""

    def prepare_adapter(self, weights: AdapterWeights) -> Any:
        """The slow part of loading an adapter, which any thread may do at any time."""

    def set_adapter(self, slot: int, prepared: Any) -> None: ...

    def check(self) -> None:
        """Raises BackendError if the backend can run nothing more."""

    def close(self) -> None: ...


class OverlappingExecutor(Executor, Protocol):
    """An executor that works while its caller goes on, and takes a launch in two halves."""

    def forward(self, batch: Sequence[Chunk]) -> None:
        """Starts the forward pass. Its tokens may be placeholders, and its samples only count."""

    def sample(self, specs: Sequence[SampleSpec]) -> Callable[[], list[SampledToken]]:
        """Samples the last forward pass, and returns a way to wait for each token."""


class JoiningExecutor(Executor, Protocol):
    """An executor that moves cached tokens, and obeys a chunk's `positions` and `key_weights`."""

    join_refusal: str | None  # Why it cannot do so for its model.

    def move_kv(
        self, source: Sequence[int], start: int, target: Sequence[int], new_start: int, count: int
    ) -> None:
        """Copies tokens between two page tables, and rotates their keys to the new positions."""
