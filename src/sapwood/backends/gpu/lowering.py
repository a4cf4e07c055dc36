"""Lowers each op to a call of kernels, on the columns that this rank holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.backends.gpu.group import RankGroup
from sapwood.backends.gpu.inputs import BatchInputs
from sapwood.backends.gpu.kernels.plain import PlainKernels, RopeTable, rotate
from sapwood.backends.gpu.kernels.plain_recurrent import DeltaRule, conv_state_floats
from sapwood.backends.gpu.pages import Pages
from sapwood.backends.gpu.weights import DeviceWeights, Shard
from sapwood.backends.lowering import LoweringTable
from sapwood.backends.packing import TILE_QUERIES, tile_tokens
from sapwood.backends.sharding import Shards
from sapwood.backends.state_groups import StateGroups
from sapwood.core import graph
from sapwood.core.graph import Graph, Node
from sapwood.core.specs import Linear, Rope

# A call takes the BatchInputs, then a tensor for each input.
Call = Callable[..., Sequence[Tensor]]


class Step(NamedTuple):
    """A call, the nodes that it reads, and the nodes that it computes."""

    call: Call
    inputs: Sequence[Node]
    outputs: Sequence[Node]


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
    tile_tokens: int = TILE_QUERIES  # The most tokens in a tile that suits every attention layer.
    _rope_tables: dict[Rope, RopeTable] = field(default_factory=dict)

    def projection(
        self, node: Node, *shards: Shard
    ) -> Callable[[BatchInputs, Tensor], list[Tensor]]:
        return self.weights.projection(shards, self.kernels, self.group, node.is_per_output)

    def rope_table(self, rope: Rope) -> RopeTable:
        if rope not in self._rope_tables:
            frequencies = torch.tensor(rope.inverse_frequencies, dtype=torch.float32)
            self._rope_tables[rope] = RopeTable(frequencies.to(self.weights.device), rope.magnitude)
        return self._rope_tables[rope]


OPS = LoweringTable[Builder, Step]("GPU")


def _step(node: Node, function: Callable[..., Tensor]) -> Step:
    """For a function of the batch's BatchInputs and the node's inputs, which gives the node."""
    return Step(lambda *arguments: [function(*arguments)], node.inputs, [node])


@OPS.rule(graph.Embed)
def _embed(b: Builder, node: graph.Embed) -> Step:
    rows, dtype = b.shards.weight_rows.get(node), b.weights.dtype
    table = b.weights.matrix([Shard.of(Linear(node.table), rows)])

    def embed(inputs: BatchInputs) -> Tensor:
        if rows is None:
            ids = inputs.token_ids
            if node.by_position:  # A trial of the largest step may run past the context.
                ids = inputs.positions.clamp(max=table.num_rows - 1)
            return table.rows(ids).to(dtype).contiguous()
        ids = inputs.token_ids - rows.start
        own = ids.clamp(0, len(rows) - 1)
        values = table.rows(own).to(dtype).masked_fill((own != ids)[:, None], 0)
        return b.group.all_reduce(values.contiguous())

    return _step(node, embed)


@OPS.rule(graph.InputEmbeddings)
def _input_embeddings(b: Builder, node: graph.InputEmbeddings) -> Step:
    def fill(inputs: BatchInputs, x: Tensor | None = None) -> Tensor:
        if x is None:
            x = inputs.positions.new_zeros(len(inputs.positions), node.width, dtype=b.weights.dtype)
        if inputs.input_embeddings is None:
            return x
        tokens, rows = inputs.input_embeddings
        return x.index_copy(0, inputs.token_rows[tokens].long(), rows.to(x.dtype))

    return _step(node, fill)


@OPS.rule(graph.HiddenStates)
def _hidden_states(b: Builder, node: graph.HiddenStates) -> Step:
    """In FP32, and in the batch's own order."""
    if node.is_per_output:
        return _step(node, lambda _, x: x.float())
    return _step(node, lambda inputs, x: x.index_select(0, inputs.token_rows).float())


@OPS.rule(graph.OutputRows)
def _output_rows(b: Builder, node: graph.OutputRows) -> Step:
    if node.inputs[0].is_per_output:
        return _step(node, lambda _, x: x)
    return _step(node, lambda inputs, x: x.index_select(0, inputs.output_rows))


@OPS.rule(graph.Concatenate)
def _concatenate(b: Builder, node: graph.Concatenate) -> Step:
    return _step(node, lambda _, *parts: torch.cat(parts, 1))


@OPS.rule(graph.Split)
def _split(b: Builder, node: graph.Split) -> Step:
    widths = [len(b.shards.held(part)) for part in node.siblings]
    return Step(lambda _, x: x.split_with_sizes(widths, 1), node.inputs, node.siblings)


@OPS.rule(graph.TakeColumns)
def _take_columns(b: Builder, node: graph.TakeColumns) -> Step:
    order = torch.tensor(node.order, device=b.weights.device)
    return _step(node, lambda _, x: x.index_select(1, order))


@OPS.rule(graph.Add)
def _add(b: Builder, node: graph.Add) -> Step:
    """Fused with a norm of the sum, if there is one."""
    norm = next((x for x in b.graph.users[node] if isinstance(x, graph.RmsNorm)), None)
    if norm is None:
        return _step(node, lambda _, x, y: x + y)
    weight, eps = b.weights.vector(norm.weight), norm.eps
    return Step(lambda _, x, y: b.kernels.add_norm(x, y, weight, eps), node.inputs, [node, norm])


@OPS.rule(graph.Multiply)
def _multiply(b: Builder, node: graph.Multiply) -> Step:
    return _step(node, lambda _, x, y: x * y)


@OPS.rule(graph.Scale)
def _scale(b: Builder, node: graph.Scale) -> Step:
    return _step(node, lambda _, x: x * node.factor)


@OPS.rule(graph.SoftCap)
def _soft_cap(b: Builder, node: graph.SoftCap) -> Step:
    return _step(node, lambda _, x: (x.float() / node.limit).tanh() * node.limit)


@OPS.rule(graph.Activate)
def _activation(b: Builder, node: graph.Activate) -> Step:
    return _step(node, lambda _, x: b.kernels.activate(node.kind, x))


@OPS.rule(graph.RmsNorm)
def _rms_norm(b: Builder, node: graph.RmsNorm) -> Step:
    weight = b.weights.vector(node.weight)
    return _step(node, lambda _, x: b.kernels.rms_norm(x, weight, node.eps))


@OPS.rule(graph.LayerNorm)
def _layer_norm(b: Builder, node: graph.LayerNorm) -> Step:
    weight, bias = b.weights.vector(node.weight), b.weights.vector(node.bias)
    normalize = partial(torch.layer_norm, weight=weight, bias=bias, eps=node.eps)
    return _step(node, lambda _, x: normalize(x.float(), weight.shape).to(x.dtype))


@OPS.rule(graph.Product)
def _linear(b: Builder, node: graph.Product) -> Step:
    columns = b.shards.weight_columns.get(node)
    shards = [Shard.of(x.layer, b.shards.held(x), columns) for x in node.siblings]
    return Step(b.projection(node, *shards), node.inputs, node.siblings)


@OPS.rule(graph.FeedForward)
def _mlp(b: Builder, node: graph.FeedForward) -> Step:
    mlp, hidden = node.mlp, b.shards.weight_rows.get(node)
    widen = b.projection(node, *(Shard.of(x, hidden) for x in (mlp.gate, mlp.up) if x))
    narrow = b.projection(node, Shard.of(mlp.down, None, hidden))
    activate = partial(b.kernels.activate, mlp.activation)
    return _step(node, lambda inputs, x: narrow(inputs, activate(*widen(inputs, x)))[0])


@OPS.rule(graph.Route)
def _route(b: Builder, node: graph.Route) -> Step:
    """A row holds the chosen experts' ids and then their weights, all in FP32."""
    top_k = node.spec.top_k

    def route(_: BatchInputs, logits: Tensor) -> Tensor:
        best, ids = logits.float().sort(dim=1, descending=True, stable=True)
        weights = (best[:, :top_k] if node.spec.renormalizes else best).softmax(1)
        return torch.cat([ids[:, :top_k].float(), weights[:, :top_k]], 1)

    return _step(node, route)


@OPS.rule(graph.Experts)
def _experts(b: Builder, node: graph.Experts) -> Step:
    """Nothing here reads the device, so it runs under a CUDA graph."""
    kernels, mlps, hidden = b.kernels, node.mlps, b.shards.weight_rows.get(node)
    gates = b.weights.matrix([Shard.of(mlp.gate, hidden) for mlp in mlps])
    ups = b.weights.matrix([Shard.of(mlp.up, hidden) for mlp in mlps if mlp.up])
    downs = b.weights.matrix([Shard.of(mlp.down, None, hidden) for mlp in mlps])

    def mix(_: BatchInputs, x: Tensor, routing: Tensor) -> Tensor:
        ids, weights = routing.chunk(2, 1)
        chosen, top_k = ids.long().flatten(), ids.shape[1]
        counts = chosen.new_zeros(len(mlps)).index_add_(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        rows = x.index_select(0, order // top_k)
        widened = (kernels.multiply_groups(rows, each, counts) for each in (gates, ups))
        activated = kernels.activate(mlps[0].activation, *widened)
        grouped = kernels.multiply_groups(activated, downs, counts)
        results = torch.empty_like(grouped).index_copy_(0, order, grouped).view(len(x), top_k, -1)
        terms = (results[:, i] * weights[:, i, None] for i in range(top_k))
        return b.group.all_reduce(reduce(torch.add, terms).to(x.dtype))

    return _step(node, mix)


@OPS.rule(graph.Rotate)
def _rope(b: Builder, node: graph.Rotate) -> Step:
    """Runs only for a result that attention does not rotate for itself."""
    table = b.rope_table(node.rope)
    return _step(node, lambda inputs, x: rotate(x, table, inputs.positions).to(x.dtype))


@OPS.rule(graph.Attention)
def _attention(b: Builder, node: graph.Attention) -> Step:
    """The kernel that stores keys applies RoPE too, if q and k have the same."""
    (q, k, v), spec, rope = node.inputs, node.spec, None
    q_width, kv_width = len(b.shards.held(q)), len(b.shards.held(k))
    if isinstance(q, graph.Rotate) and isinstance(k, graph.Rotate) and q.rope == k.rope:
        rope, q, k = b.rope_table(q.rope), q.inputs[0], k.inputs[0]
    b.tile_tokens = min(b.tile_tokens, tile_tokens(q_width // kv_width))
    group = b.state_groups.group(node)
    layer = b.pages.add_layer(kv_width // spec.head_dim, spec.head_dim, group)

    def attend(inputs: BatchInputs, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        cache, inputs = b.pages.layers[layer], inputs.for_group(group)
        q = b.kernels.rope_and_store(q, k, v, rope, cache, inputs)
        if spec.window and b.pages.is_encoder:  # An encoder's window has two sides.
            reaches = inputs.reaches.minimum(inputs.positions + (spec.window - 1))
            inputs = replace(inputs, reaches=reaches)
        return [b.kernels.attend(q, cache, inputs, spec.scale, spec.window, spec.soft_cap)]

    return Step(attend, (q, k, v), [node])


@OPS.rule(graph.CausalConv)
def _causal_conv(b: Builder, node: graph.CausalConv) -> Step:
    own_channels = node.weight.matrix()[list(b.shards.held(node))]
    weight = torch.from_numpy(own_channels.T.copy()).to(b.weights.device)
    place = b.pages.add_state(conv_state_floats(weight))

    def convolve(inputs: BatchInputs, x: Tensor) -> Tensor:
        return b.kernels.causal_conv(x, weight, b.pages.state(place), inputs)

    return _step(node, convolve)


@OPS.rule(graph.GatedDeltaRule)
def _gated_delta_rule(b: Builder, node: graph.GatedDeltaRule) -> Step:
    spec, heads = node.spec, list(b.shards.held(node.inputs[3]))
    first_columns = b.shards.held(node.inputs[1])[:: spec.key_dim]
    key_heads = [first_columns.index(spec.key_heads[head] * spec.key_dim) for head in heads]
    rule = DeltaRule(
        spec.key_dim,
        spec.value_dim,
        torch.tensor(key_heads, dtype=torch.int32, device=b.weights.device),
        b.weights.vector(spec.decay_rate)[heads],
        b.weights.vector(spec.dt_bias)[heads],
    )
    place = b.pages.add_state(rule.state_floats)

    def recur(inputs: BatchInputs, *tensors: Tensor) -> Tensor:
        return b.kernels.gated_delta_rule(tensors, rule, b.pages.state(place), inputs)

    return _step(node, recur)
