"""The weights and settings that ops take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sapwood.core.weight import Bytes, Weight

Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid"]


@dataclass(frozen=True)
class LoraTarget:
    """A layer as an adapter knows it: a module of the original checkpoint, or some of its rows."""

    module: str
    num_rows: int  # Of the whole module.
    rows: tuple[int, ...] | None = None
    columns: tuple[int, ...] | None = None  # The module's column for each of the layer's.


class LoraWeights(NamedTuple):
    """One layer's LoRA matrices. They add scale * x @ A.T @ B.T to its result."""

    a: Bytes  # [rank, input]
    b: Bytes  # [output, rank]
    dtype: str  # F32, F16 or BF16
    scale: float


AdapterWeights = Mapping[LoraTarget, LoraWeights]


class Linear(NamedTuple):
    """x @ weight.T + bias, and the name under which a LoRA adapter may add to that."""

    weight: Weight  # [output, input]
    bias: Weight | None = None
    lora_target: LoraTarget | None = None


class Mlp(NamedTuple):
    """down(activation(gate(x)) * up(x)), or without the product."""

    gate: Linear
    up: Linear | None
    down: Linear
    activation: Activation = "silu"


@dataclass(frozen=True)
class Rope:
    """Pairs dimension i of each head with dimension i + half, and rotates them by position."""

    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0  # Scales the pairs whose frequency is not 0.


@dataclass(frozen=True)
class AttentionSpec:
    head_dim: int
    scale: float  # Of each product of a query and a key.
    window: int | None = None  # A token sees this many keys, its own included.
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).


@dataclass(frozen=True)
class RouterSpec:
    """Chooses the `top_k` likeliest experts under a softmax over all of them."""

    top_k: int
    renormalizes: bool  # Whether the chosen experts' weights are scaled to add up to 1.


@dataclass(frozen=True)
class DeltaRuleSpec:
    key_dim: int
    value_dim: int
    key_heads: tuple[int, ...]  # For each value head, the head of q and k that it reads.
    decay_rate: Weight  # For each value head: -exp(A_log).
    dt_bias: Weight  # For each value head.
