"""Mixtures of experts: choosing each token's, and running them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import LoadError
from sapwood.core.graph import MlpNode, Node, Recorder, added
from sapwood.core.ops.products import Mlp
from sapwood.core.weight import Floats, Weight

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
ID_TYPES = {"I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True)
class RouterSpec:
    """How a token's logits, one for each expert, choose its experts and their weights.

        scores = scoring(logits)
        ids = the top_k of scores + selection_bias, within the top_groups; or table[token id]
        weights = scores[ids] / (their sum + eps, if it renormalizes) * scale * expert_scales[ids]

    A group is a run of neighbouring experts, and ranks by the sum of its two best biased scores.
    Ties go to the lowest index.
    """

    top_k: int
    renormalizes: bool
    scoring: Scoring = added("softmax")
    selection_bias: Weight | None = added(None)
    num_groups: int = added(1)
    top_groups: int = added(1)
    scale: float = added(1.0)
    expert_scales: Weight | None = added(None)
    eps: float = added(1e-20)
    table: Weight | None = added(None)  # [token id, top_k], of integers.


@dataclass(eq=False)
class Route(Node):
    """The result of `Ops.route`: `top_k` ids and as many weights for each token."""

    spec: RouterSpec

    @property
    def num_experts(self) -> int:
        return self.inputs[0].width

    def scales(self) -> Floats:
        """The factor of each expert's weight."""
        own = self.spec.expert_scales
        return np.full(self.num_experts, self.spec.scale, np.float32) * (own.floats() if own else 1)

    def table(self) -> NDArray[np.int32] | None:
        """Each token id's experts, if a table gives them."""
        if not (table := self.spec.table):
            return None
        if table.dtype not in ID_TYPES:
            raise LoadError(f"tensor {table.name} has type {table.dtype}; it must be I32 or I64")
        ids = table.whole().view(ID_TYPES[table.dtype])
        if ids.min() < 0 or ids.max() >= self.num_experts:
            raise LoadError(f"tensor {table.name} names experts outside the {self.num_experts}")
        return ids.astype(np.int32)


@dataclass(eq=False)
class Experts(MlpNode):
    """The result of `Ops.experts`. Its inputs are the tokens' rows and their `Route`."""

    mlps: Sequence[Mlp]

    @property
    def down(self) -> Weight:
        return self.mlps[0].down.weight


class ExpertOps(Recorder):
    def route(self, logits: Node, spec: RouterSpec) -> Node:
        """The ids and weights of each token's experts. Only `experts` can take the result."""
        if spec.table and spec.table.shape[1:] != (spec.top_k,):
            raise ValueError(f"a table of experts must have {spec.top_k} for each token id")
        return self._record(Route((logits,), 2 * spec.top_k, spec))

    def experts(self, x: Node, routing: Node, mlps: Sequence[Mlp]) -> Node:
        """The weighted sum of the results of the MLPs that `route` chose."""
        if not isinstance(routing, Route) or routing.num_experts != len(mlps):
            raise ValueError(f"{len(mlps)} experts need a route among as many")
        return self._record(Experts((x, routing), mlps[0].down.weight.shape[0], mlps))
