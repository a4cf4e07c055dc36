"""Lowers a graph to a native program, in which a tensor is a number."""

from dataclasses import dataclass, field

from sapwood.backends.cpu import _native
from sapwood.backends.cpu.matrices import MatrixLoader
from sapwood.backends.lowering import LoweringTable
from sapwood.backends.state_groups import StateGroups
from sapwood.core import graph
from sapwood.core.graph import Graph, Node
from sapwood.core.specs import Linear, Rope

Values = dict[Node, int]  # What a rule makes: its node, and any that it computes with that one.


@dataclass
class Builder:
    """What the rules share while one graph is lowered."""

    graph: Graph
    program: _native.Program
    weights: MatrixLoader
    groups: StateGroups
    values: Values = field(default_factory=dict)
    rope_angles: dict[Rope, int] = field(default_factory=dict)

    def inputs(self, node: Node) -> list[int]:
        return [self.values[source] for source in node.inputs]

    def input(self, node: Node) -> int:
        return self.values[node.inputs[0]]


OPS = LoweringTable[Builder, Values]("native")


def lower(
    source: Graph,
    program: _native.Program,
    weights: MatrixLoader,
    groups: StateGroups | None = None,
) -> None:
    """Records the graph in an empty program, and finishes that."""
    OPS.check(source)
    builder = Builder(source, program, weights, groups or StateGroups())
    for node in source.nodes:
        if node not in builder.values:
            builder.values |= OPS.lower(builder, node)
    program.finish(builder.values[source.result])


@OPS.rule(graph.Embed)
def _embed(b: Builder, node: graph.Embed) -> Values:
    return {node: b.program.embed(b.weights.matrix(Linear(node.table)), node.by_position)}


@OPS.rule(graph.InputEmbeddings)
def _input_embeddings(b: Builder, node: graph.InputEmbeddings) -> Values:
    return {node: b.program.input_embeddings(node.width, b.input(node) if node.inputs else -1)}


@OPS.rule(graph.HiddenStates)
def _hidden_states(b: Builder, node: graph.HiddenStates) -> Values:
    b.program.hidden_states(b.input(node))
    return {}


@OPS.rule(graph.OutputRows)
def _output_rows(b: Builder, node: graph.OutputRows) -> Values:
    return {node: b.program.output_rows(b.input(node))}


@OPS.rule(graph.Concatenate)
def _concatenate(b: Builder, node: graph.Concatenate) -> Values:
    return {node: b.program.concatenate(b.inputs(node))}


@OPS.rule(graph.Split)
def _split(b: Builder, node: graph.Split) -> Values:
    parts = b.program.split(b.input(node), [part.width for part in node.siblings])
    return dict(zip(node.siblings, parts, strict=True))


@OPS.rule(graph.TakeColumns)
def _take_columns(b: Builder, node: graph.TakeColumns) -> Values:
    return {node: b.program.take_columns(b.input(node), node.order)}


@OPS.rule(graph.Add)
def _add(b: Builder, node: graph.Add) -> Values:
    return {node: b.program.add(*b.inputs(node))}


@OPS.rule(graph.Multiply)
def _multiply(b: Builder, node: graph.Multiply) -> Values:
    return {node: b.program.multiply(*b.inputs(node))}


@OPS.rule(graph.Scale)
def _scale(b: Builder, node: graph.Scale) -> Values:
    return {node: b.program.scale(b.input(node), node.factor)}


@OPS.rule(graph.SoftCap)
def _soft_cap(b: Builder, node: graph.SoftCap) -> Values:
    return {node: b.program.soft_cap(b.input(node), node.limit)}


@OPS.rule(graph.Activate)
def _activation(b: Builder, node: graph.Activate) -> Values:
    return {node: b.program.activation(b.input(node), _native.Nonlinearity[node.kind])}


@OPS.rule(graph.RmsNorm)
def _rms_norm(b: Builder, node: graph.RmsNorm) -> Values:
    return {node: b.program.rms_norm(b.input(node), node.weight.floats().tolist(), node.eps)}


@OPS.rule(graph.LayerNorm)
def _layer_norm(b: Builder, node: graph.LayerNorm) -> Values:
    weight, bias = node.weight.floats().tolist(), node.bias.floats().tolist()
    return {node: b.program.layer_norm(b.input(node), weight, bias, node.eps)}


@OPS.rule(graph.Product)
def _linear(b: Builder, node: graph.Product) -> Values:
    matrices = [b.weights.matrix(product.layer) for product in node.siblings]
    return dict(zip(node.siblings, b.program.linear(b.input(node), matrices), strict=True))


@OPS.rule(graph.FeedForward)
def _mlp(b: Builder, node: graph.FeedForward) -> Values:
    return {node: b.program.mlp(b.input(node), b.weights.mlps([node.mlp]))}


@OPS.rule(graph.Route)
def _route(b: Builder, node: graph.Route) -> Values:
    return {node: b.program.route(b.input(node), node.spec.top_k, node.spec.renormalizes)}


@OPS.rule(graph.Experts)
def _experts(b: Builder, node: graph.Experts) -> Values:
    x, routing = b.inputs(node)
    return {node: b.program.experts(x, routing, b.weights.mlps(node.mlps))}


@OPS.rule(graph.Rotate)
def _rope(b: Builder, node: graph.Rotate) -> Values:
    if (rope := node.rope) not in b.rope_angles:
        b.rope_angles[rope] = b.program.rope_angles(rope.inverse_frequencies, rope.magnitude)
    return {node: b.program.rope(b.input(node), b.rope_angles[rope])}


@OPS.rule(graph.Attention)
def _attention(b: Builder, node: graph.Attention) -> Values:
    (q, k, v), spec = b.inputs(node), node.spec
    settings = spec.head_dim, spec.scale, spec.window or 0, spec.soft_cap or 0
    return {node: b.program.attention(q, k, v, *settings, group=b.groups.group(node))}


@OPS.rule(graph.CausalConv)
def _causal_conv(b: Builder, node: graph.CausalConv) -> Values:
    """Fused with an activation, if nothing else reads its result."""
    weights, num_taps = node.weight.matrix().ravel().tolist(), node.weight.shape[1]
    if isinstance(user := b.graph.only_user(node), graph.Activate):
        kind = _native.Nonlinearity[user.kind]
        return {user: b.program.causal_conv(b.input(node), weights, num_taps, kind)}
    return {node: b.program.causal_conv(b.input(node), weights, num_taps, None)}


@OPS.rule(graph.GatedDeltaRule)
def _gated_delta_rule(b: Builder, node: graph.GatedDeltaRule) -> Values:
    (q, k, v, decay, beta), spec = b.inputs(node), node.spec
    shape = spec.key_dim, spec.value_dim, spec.key_heads
    gates = spec.decay_rate.floats().tolist(), spec.dt_bias.floats().tolist()
    return {node: b.program.gated_delta_rule(q, k, v, decay, beta, *shape, *gates)}
