"""Lowers routers and experts. Unless experts are on the CPU, all of it runs under a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.backends.gpu.kernels.plain.experts import Router
from sapwood.backends.gpu.kernels.plain.products import HiddenActivation
from sapwood.backends.gpu.lowering import OPS, Builder, Step, single_step
from sapwood.backends.gpu.matrices.matrix import Matrix
from sapwood.backends.gpu.matrices.weights import Shard
from sapwood.backends.gpu.offload import RunExperts
from sapwood.backends.gpu.step.inputs import BatchInputs
from sapwood.core.graph import Node
from sapwood.core.ops.experts import Experts, Route
from sapwood.core.ops.products import Linear


class _Stack(NamedTuple):
    """The rows of some layers of each expert, one expert after another."""

    matrices: Matrix
    bias: Tensor | None


@OPS.rule(Route)
def _route(b: Builder, node: Route) -> Step:
    spec, device, table = node.spec, b.weights.device, node.table()
    router = Router(
        spec.top_k,
        spec.scoring,
        torch.from_numpy(node.scales()).to(device),
        spec.eps if spec.renormalizes else None,
        spec.num_groups,
        spec.top_groups,
        b.weights.vector(spec.selection_bias) if spec.selection_bias else None,
        None if table is None else torch.from_numpy(table).to(device),
    )

    def route(inputs: BatchInputs, logits: Tensor) -> Tensor:
        if table is None:
            return b.kernels.route(logits, router)
        return b.kernels.route(logits, router, _token_ids(inputs, node))

    return single_step(node, route)


@OPS.rule(Experts)
def _experts(b: Builder, node: Experts) -> Step:
    """Four launches: the sort, the gate and up with their activation, the down, and the sum."""
    if b.host and (run := b.host.open_experts(node)):
        return _on_host(b, node, run)
    count, hidden, kernels = len(node.mlps), b.shards.weight_rows.get(node), b.kernels
    held = b.shards.experts.get(node, range(count))
    mlps = node.mlps[held.start : held.stop]
    layers = [x for mlp in mlps for x in (mlp.gate, mlp.up) if x]
    activation = HiddenActivation(mlps[0].activation, is_gated=len(layers) > len(mlps))
    is_one_product = not activation.is_gated or layers[0].weight.dtype == layers[1].weight.dtype
    parts = [layers] if is_one_product else [layers[::2], layers[1::2]]
    wide = [_stack(b, part, hidden, None) for part in parts]
    narrow = _stack(b, [mlp.down for mlp in mlps], None, hidden)

    def mix(_: BatchInputs, x: Tensor, routing: Tensor) -> Tensor:
        if held.start:  # The experts are renumbered, so that this rank's choices sort first.
            ids, weights = routing.chunk(2, 1)
            routing = torch.cat([(ids + (count - held.start)) % count, weights], 1)
        ends, tokens, places = kernels.group_by_expert(routing, count)
        ends = ends[: len(held)]
        own = activation if is_one_product else None
        products = [kernels.multiply_groups(x, m, ends, tokens, bias, own) for m, bias in wide]
        units = products[0] if is_one_product else kernels.activate(activation.kind, *products)
        results = kernels.multiply_groups(units, narrow.matrices, ends, None, narrow.bias)
        if len(held) < count:  # The other ranks' rows are unwritten. The last stands for them all.
            results[-1:].masked_fill_(ends[-1] < len(results), 0)
            places = places.masked_fill(places >= ends[-1], len(results) - 1)
        return b.group.all_reduce(kernels.combine(results, routing, places))

    return single_step(node, mix)


def _on_host(b: Builder, node: Experts, run: RunExperts) -> Step:
    """The tokens' rows and the router's logits go to the CPU, and the weighted sums come back."""
    source, route = node.inputs
    has_table = isinstance(route, Route) and route.spec.table is not None

    def mix(inputs: BatchInputs, x: Tensor, logits: Tensor) -> list[Tensor]:
        parts = [x, logits, _token_ids(inputs, node)[:, None]] if has_table else [x, logits]
        words = torch.cat([part.float() for part in parts], 1).view(torch.int32)
        rows, ids = b.platform.download(words)().view(np.float32), [0] * len(x)
        if has_table:
            rows, ids = rows[:, :-1], rows[:, -1].astype(int).tolist()
        sums = b.platform.upload(run(rows, ids).view(np.int32))
        return [sums.view(torch.float32).to(x.dtype)]

    return Step(mix, (source, route.inputs[0]), [node], waits=True)


def _token_ids(inputs: BatchInputs, node: Node) -> Tensor:
    return inputs.token_ids[inputs.output_rows] if node.is_per_output else inputs.token_ids


def _stack(
    b: Builder, layers: Sequence[Linear], rows: range | None, columns: range | None
) -> _Stack:
    shards = [Shard.of(layer, rows, columns) for layer in layers]
    return _Stack(b.weights.matrix(shards), b.weights.bias(shards))
