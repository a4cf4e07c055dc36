"""The contract between models, backends and the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from sapwood.core.batch import Chunk, SampledToken
from sapwood.core.weight import Bytes, Floats, Weight

Tensor = TypeVar("Tensor")
Activation = Literal["silu", "gelu_tanh", "gelu"]


@dataclass(frozen=True)
class LoraTarget:
    """A layer as an adapter knows it: a module of the original checkpoint, or some of its rows."""

    module: str
    num_rows: int  # Of the whole module.
    rows: tuple[int, ...] | None = None


class LoraWeights(NamedTuple):
    """An adapter adds scale * x @ A.T @ B.T to a layer."""

    a: Bytes  # [rank, input]
    b: Bytes  # [output, rank]
    dtype: str  # F32, F16 or BF16
    scale: float


AdapterWeights = Mapping[LoraTarget, LoraWeights]


class Linear(NamedTuple):
    weight: Weight  # [output, input]
    bias: Weight | None = None
    site: LoraTarget | None = None


class Mlp(NamedTuple):
    """down(activation(gate(x)) * up(x)), or without the product."""

    gate: Linear
    up: Linear | None
    down: Linear
    activation: Activation = "silu"


@dataclass(frozen=True)
class Rope:
    """Pairs dimension i of each head with dimension i + half, and turns them by position."""

    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0  # Of the pairs whose frequency is not 0.


class Ops(Protocol[Tensor]):
    """What a model is written in. A tensor has a row for each token of the batch.

    A model cannot see into a tensor or the batch, so a backend may record its calls once and
    replay them. Backends load each weight the first time that they meet it.
    """

    def embed(self, table: Weight, *, by_position: bool = False) -> Tensor: ...

    def input_embeddings(self, width: int, otherwise: Tensor | None = None) -> Tensor:
        """The rows that the batch brings. Tokens that have none get `otherwise`'s, or zeros."""

    def hidden_states(self, x: Tensor) -> None:
        """Lets the caller read it after each step. A model exposes at most one tensor."""

    def concatenate(self, *parts: Tensor) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        """Normalises each run of len(weight) values: the whole row, or each head."""

    def layer_norm(self, x: Tensor, weight: Weight, bias: Weight, eps: float) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        """limit * tanh(x / limit)"""

    def take_columns(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """One result for each layer."""

    def mlp(self, x: Tensor, mlp: Mlp) -> Tensor: ...

    def experts(
        self, x: Tensor, logits: Tensor, experts: Sequence[Mlp], top_k: int, renormalizes: bool
    ) -> Tensor:
        """The likeliest experts' results, weighed by a softmax over all logits or over theirs."""

    def rope(self, x: Tensor, rope: Rope) -> Tensor: ...

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        head_dim: int,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Caches k and v, attends causally but for a chunk's spans, and has its part of a page.

        In an encoder, `window` limits the keys after a token as well as those before it.
        """

    def output_rows(self, x: Tensor) -> Tensor:
        """Keeps only the rows that have a draw."""


class Model(Protocol):
    overflows_float16: bool
    is_encoder: bool  # It takes whole sequences, so no layer's keys outlast that layer.
    vocab_size: int
    context_length: int

    @property
    def weight_bytes(self) -> int: ...

    @property
    def converted_bytes(self) -> int:
        """Of those weights, the ones that cannot be read in place from their file."""

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """The logits of the output rows."""


class Executor(Protocol):
    """A model that a backend has loaded, with its KV cache. Work happens in the order given."""

    page_tokens: int
    page_bytes: int
    num_pages: int
    is_in_host_memory: bool
    numerics: str  # Names all that decides its bits besides the model.
    step_tokens: int  # The most in one batch.
    runs_ahead: bool  # Whether it takes a batch, with placeholders, while the last one still runs.
    num_adapter_slots: int
    max_adapter_rank: int | None

    def copy_page(self, source: int, target: int) -> None: ...

    def read_pages(self, page_ids: Sequence[int]) -> Callable[[], Sequence[memoryview]]:
        """Starts a copy, and returns a way for any thread to wait for it."""

    def write_pages(self, page_ids: Sequence[int], pages: Sequence[memoryview]) -> None: ...

    def launch(self, batch: Sequence[Chunk]) -> Callable[[], list[SampledToken]]:
        """Returns a way to wait for each draw's result. Running a chunk twice is harmless."""

    def logits(self, batch: Sequence[Chunk]) -> Floats:
        """Runs a batch without sampling: the model's result, with a row for each draw."""

    def hidden_states(self) -> Callable[[], Floats]:
        """Returns a way to wait for what the model exposed in the last launch."""

    def prepare_adapter(self, terms: AdapterWeights) -> Any:
        """The slow part of loading one, which any thread may do at any time."""

    def set_adapter(self, slot: int, prepared: Any) -> None: ...

    def check(self) -> None:
        """Raises BackendError if the backend can run nothing more."""

    def close(self) -> None: ...
