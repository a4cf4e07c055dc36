"""Lowers each op to a call of kernels, on the columns that this rank holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.backends.gpu import rules
from sapwood.backends.gpu.kernels.plain import PlainKernels
from sapwood.backends.gpu.kernels.plain.rope import RopeTable
from sapwood.backends.gpu.matrices.projection import Projection
from sapwood.backends.gpu.matrices.weights import DeviceWeights, Shard
from sapwood.backends.gpu.offload import Host
from sapwood.backends.gpu.pages import Pages
from sapwood.backends.gpu.parallel.group import RankGroup
from sapwood.backends.gpu.platform import Platform
from sapwood.backends.lowering import LoweringTable
from sapwood.backends.packing import TILE_QUERIES
from sapwood.backends.sharding import Shards
from sapwood.backends.state_groups import StateGroups
from sapwood.core.graph import Graph, Node
from sapwood.core.ops.rope import Rope

# A call takes the BatchInputs, then a tensor for each input.
Call = Callable[..., Sequence[Tensor]]


class Step(NamedTuple):
    """A call, the nodes that it reads, and the nodes that it computes."""

    call: Call
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    waits: bool = False  # Whether the host waits for the device in it, which no graph can hold.


@dataclass
class Builder:
    """What the rules share while one graph is lowered."""

    graph: Graph
    shards: Shards
    state_groups: StateGroups
    kernels: PlainKernels
    group: RankGroup
    weights: DeviceWeights
    pages: Pages
    platform: Platform
    host: Host | None = None
    tile_tokens: int = TILE_QUERIES  # The most tokens in a tile that suits every attention layer.
    _rope_tables: dict[Rope, RopeTable] = field(default_factory=dict)

    def projection(self, node: Node, *shards: Shard) -> Projection:
        return self.weights.projection(shards, self.kernels, self.group, node.is_per_output)

    def rope_table(self, rope: Rope) -> RopeTable:
        if rope not in self._rope_tables:
            device = self.weights.device
            frequencies = torch.tensor(rope.inverse_frequencies, dtype=torch.float32, device=device)
            axes = torch.tensor(rope.axes, dtype=torch.int32, device=device) if rope.axes else None
            self._rope_tables[rope] = RopeTable(frequencies, rope.magnitude, axes)
        return self._rope_tables[rope]


OPS = LoweringTable[Builder, Step]("GPU", rules)


def single_step(node: Node, function: Callable[..., Tensor]) -> Step:
    """For a function of the batch's BatchInputs and the node's inputs, which gives the node."""
    return Step(lambda *arguments: [function(*arguments)], node.inputs, [node])
