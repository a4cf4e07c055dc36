"""Turns a traced model into a list of calls on one rank's shard of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.backends import trace
from sapwood.backends.gpu.adapters import Adapters
from sapwood.backends.gpu.group import Group
from sapwood.backends.gpu.inputs import TILE_QUERIES, Inputs, tile_tokens
from sapwood.backends.gpu.kernels.plain import PlainKernels, RopeTable
from sapwood.backends.gpu.matrix import Matrix
from sapwood.backends.gpu.pages import Pages
from sapwood.backends.gpu.rare_formats import RareFormat
from sapwood.backends.gpu.sharding import plan_shards
from sapwood.backends.trace import Node
from sapwood.core.ops import Linear, Rope
from sapwood.core.weight import Weight

Call = Callable[..., Sequence[Tensor]]  # Takes the batch's Inputs, then its nodes' tensors.
Part = tuple[Linear, range | None, range | None]  # A layer's rows and columns; None for all.
Matrices = dict[tuple[torch.dtype, tuple[tuple[Weight, range, range], ...]], Matrix]


class _Step(NamedTuple):
    call: Call
    inputs: Sequence[Node]
    outputs: Sequence[Node]


class Program:
    def __init__(
        self,
        nodes: list[Node],
        kernels: PlainKernels,
        group: Group,
        pages: Pages,
        dtype: torch.dtype,
        device: torch.device,
        adapters: Adapters | None,
        shared_matrices: Matrices,
    ) -> None:
        self.hidden_states: Tensor | None = None  # By the last run, in the batch's order.
        self._adapters, self._shared_matrices = adapters, shared_matrices
        self.tile_tokens = TILE_QUERIES
        self._kernels, self._group, self._dtype, self._device = kernels, group, dtype, device
        self._shards = plan_shards(nodes, group.rank, group.size)
        self._widths: dict[Node, int] = {}  # On this rank.
        self._matrices: Matrices = {}
        self._turns: dict[Rope | None, RopeTable | None] = {None: None}
        self._pages = pages

        self._result = nodes[-1]
        self._steps: list[_Step] = []
        for node, following in zip(nodes, [*nodes[1:], None], strict=True):
            if node not in self._widths:  # Or else an earlier step makes it too.
                self._steps.append(step := self._compile(node, following))
                for output in step.outputs:
                    self._widths[output] = self._width(output)
        last_use = {node: step for step in self._steps for node in step.inputs}
        self._dead = [{x for x in step.inputs if last_use[x] is step} for step in self._steps]

    def run(self, inputs: Inputs) -> Tensor:
        """The logits, whole on every rank. The token ids must hold no placeholders."""
        values: dict[Node, Tensor] = {}
        for step, dead in zip(self._steps, self._dead, strict=True):
            results = step.call(inputs, *(values[node] for node in step.inputs))
            values.update(zip(step.outputs, results, strict=True))
            for node in dead:
                del values[node]
        return self._group.join_columns(values[self._result], self._result.width)

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.num_bytes for matrix in self._matrices.values())

    @property
    def expands_weights(self) -> bool:
        return any(isinstance(matrix.format, RareFormat) for matrix in self._matrices.values())

    def release(self) -> None:
        """Its calls refer back to it, so its memory would otherwise wait for a collection."""
        self._steps.clear()
        self._matrices.clear()
        self._shared_matrices.clear()

    def _width(self, node: Node) -> int:
        if isinstance(node, trace.Product):
            return len(self._shards.rows.get(node, range(node.width)))
        return self._widths[node.inputs[0]] if isinstance(node, trace.Norm) else node.width

    def _compile(self, node: Node, following: Node | None) -> _Step:
        kernels = self._kernels
        outputs: Sequence[Node] = [node]
        call: Call
        match node, following:
            case trace.Add(), trace.Norm(inputs=[source]) as norm if source is node:
                outputs, weight = [node, norm], self._vector(norm.weight)
                call = lambda _, a, b: kernels.add_norm(a, b, weight, norm.eps)
            case trace.Add(), _:
                call = lambda _, a, b: [a + b]
            case trace.Norm() as norm, _:
                weight = self._vector(norm.weight)
                call = lambda _, x: [kernels.rms_norm(x, weight, norm.eps)]
            case trace.OutputRows(), _:
                call = lambda inputs, x: [x.index_select(0, inputs.output_rows)]
            case trace.Product(siblings=siblings), _:
                rows, columns = self._shards.rows.get, self._shards.columns.get
                project = self._projection([(x.layer, rows(x), columns(x)) for x in siblings], node)
                outputs, call = siblings, project
            case trace.Given(), _:
                call = partial(self._given, node.width)
            case trace.Exposed(), _:
                call = partial(self._expose, node.is_per_output)
            case trace.Concatenation(), _:
                call = lambda _, *parts: [torch.cat(parts, 1)]
            case trace.Embed() as embed, _:
                call = self._embed(embed)
            case trace.Experts() as experts, _:
                call = self._experts(experts)
            case trace.FeedForward() as mlp, _:
                call = self._mlp(mlp)
            case trace.LayerNorm() as norm, _:
                weight, bias = self._vector(norm.weight), self._vector(norm.bias)
                normalize = partial(torch.layer_norm, weight=weight, bias=bias, eps=norm.eps)
                call = lambda _, x: [normalize(x.float(), weight.shape).to(x.dtype)]
            case trace.Scale(factor=factor), _:
                call = lambda _, x: [x * factor]
            case trace.SoftCap(limit=limit), _:
                call = lambda _, x: [(x.float() / limit).tanh() * limit]
            case trace.Columns(), _:
                order = torch.tensor(node.order, device=self._device)
                call = lambda _, x: [x.index_select(1, order)]
            case trace.Attention() as attention, _:
                call = self._attention(attention)
            case _:
                raise TypeError(type(node))
        return _Step(call, node.inputs, outputs)

    def _given(self, width: int, inputs: Inputs, x: Tensor | None = None) -> list[Tensor]:
        if x is None:
            x = torch.zeros(len(inputs.positions), width, dtype=self._dtype, device=self._device)
        if inputs.input_embeddings is None:
            return [x]
        tokens, rows = inputs.input_embeddings
        return [x.index_copy(0, inputs.token_rows[tokens].long(), rows.to(x.dtype))]

    def _expose(self, is_per_output: bool, inputs: Inputs, x: Tensor) -> list[Tensor]:
        self.hidden_states = (x if is_per_output else x.index_select(0, inputs.token_rows)).float()
        return [x]

    def _embed(self, node: trace.Embed) -> Call:
        rows = self._shards.rows.get(node)
        table = self._matrix([(Linear(node.table), rows, None)])

        def embed(inputs: Inputs) -> list[Tensor]:
            if rows is None:
                ids = inputs.token_ids
                if node.by_position:  # A trial of the largest step may run past the context.
                    ids = inputs.positions.clamp(max=table.num_rows - 1)
                return [table.rows(ids).to(self._dtype).contiguous()]
            ids = inputs.token_ids - rows.start
            own = ids.clamp(0, len(rows) - 1)
            values = table.rows(own).to(self._dtype).masked_fill((own != ids)[:, None], 0)
            return [self._group.add_up(values.contiguous())]

        return embed

    def _mlp(self, node: trace.FeedForward) -> Call:
        [mlp], hidden = node.mlps, self._shards.rows.get(node)
        widen = self._projection([(x, hidden, None) for x in (mlp.gate, mlp.up) if x], node)
        narrow = self._projection([(mlp.down, None, hidden)], node)
        activate = partial(self._kernels.activate, mlp.activation)
        return lambda inputs, x: narrow(inputs, activate(*widen(inputs, x)))

    def _experts(self, node: trace.Experts) -> Call:
        """Nothing here reads the device, so it runs under a graph."""
        kernels, mlps, hidden = self._kernels, node.mlps, self._shards.rows.get(node)
        gates = self._matrix([(mlp.gate, hidden, None) for mlp in mlps])
        ups = self._matrix([(mlp.up, hidden, None) for mlp in mlps if mlp.up])
        downs = self._matrix([(mlp.down, None, hidden) for mlp in mlps])

        def mix(_: Inputs, x: Tensor, logits: Tensor) -> list[Tensor]:
            best, chosen = logits.float().sort(dim=1, descending=True, stable=True)
            weights = (best[:, : node.top_k] if node.renormalizes else best).softmax(1)
            chosen = chosen[:, : node.top_k].flatten()
            counts = chosen.new_zeros(len(mlps)).index_add_(0, chosen, torch.ones_like(chosen))
            order = chosen.argsort(stable=True)
            rows = x.index_select(0, order // node.top_k)
            widened = (kernels.multiply_groups(rows, each, counts) for each in (gates, ups))
            grouped = kernels.multiply_groups(
                kernels.activate(mlps[0].activation, *widened), downs, counts
            )
            results = (
                torch.empty_like(grouped)
                .index_copy_(0, order, grouped)
                .view(len(x), node.top_k, -1)
            )
            terms = (results[:, i] * weights[:, i, None] for i in range(node.top_k))
            return [self._group.add_up(reduce(torch.add, terms).to(x.dtype))]

        return mix

    def _attention(self, node: trace.Attention) -> Call:
        q_width, kv_width = (self._widths[x] for x in node.inputs[:2])
        self.tile_tokens = min(self.tile_tokens, tile_tokens(q_width // kv_width))
        layer = self._pages.add_layer(kv_width // node.head_dim, node.head_dim)
        if node.rope is not None and node.rope not in self._turns:
            frequencies = torch.tensor(
                node.rope.inverse_frequencies, dtype=torch.float32, device=self._device
            )
            self._turns[node.rope] = RopeTable(frequencies, node.rope.magnitude)
        turns = self._turns[node.rope]

        def attend(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
            cache = self._pages.layers[layer]
            q = self._kernels.turn_and_store(q, k, v, turns, cache, inputs)
            if node.window and not self._pages.lasts:  # An encoder's window has two sides.
                reaches = inputs.reaches.minimum(inputs.positions + (node.window - 1))
                inputs = replace(inputs, reaches=reaches)
            return [self._kernels.attend(q, cache, inputs, node.scale, node.window, node.soft_cap)]

        return attend

    def _projection(self, parts: list[Part], node: Node) -> Call:
        """Neighbours of one type become one product. A share of the columns gives a partial sum."""
        is_partial, adapters = parts[0][2] is not None, self._adapters
        runs = []
        for (_, is_biased), members in groupby(
            parts, lambda x: (x[0].weight.dtype, bool(x[0].bias))
        ):
            run = list(members)
            spans = [rows or range(layer.weight.shape[0]) for layer, rows, _ in run]
            biases = [
                self._vector(layer.bias)[span.start : span.stop].to(self._dtype)
                for (layer, _, _), span in zip(run, spans, strict=True)
                if layer.bias
            ]
            bias = torch.cat(biases) if is_biased else None
            for (layer, _, columns), span in zip(run, spans, strict=True):
                if adapters and layer.site:
                    adapters.add_site(layer.site, span, columns or range(layer.weight.shape[1]))
            sites = [layer.site for layer, _, _ in run]
            runs.append((self._matrix(run), bias, [len(span) for span in spans], sites))

        def project(inputs: Inputs, x: Tensor) -> list[Tensor]:
            results: list[Tensor] = []
            tiles = inputs.adapter_tiles[node.is_per_output]
            x = x.to(self._dtype)  # A soft cap leaves it in FP32.
            for matrix, bias, widths, sites in runs:
                product = self._kernels.multiply(x, matrix)
                if adapters and len(tiles):
                    for site, own in zip(sites, product.split_with_sizes(widths, 1), strict=True):
                        if site:
                            self._kernels.add_term(x, own, adapters.terms[site], tiles)
                product = self._group.add_up(product) if is_partial else product
                results += (product if bias is None else product + bias).split_with_sizes(widths, 1)
            return results

        return project

    def _matrix(self, parts: list[Part]) -> Matrix:
        blocks = tuple(
            (weight, rows or range(weight.shape[0]), columns or range(weight.shape[1]))
            for (weight, *_), rows, columns in parts
        )
        if (key := (self._dtype, blocks)) not in self._shared_matrices:
            weights = [weight.part(rows, columns) for weight, rows, columns in blocks]
            self._shared_matrices[key] = Matrix.load(weights, self._dtype, self._device)
        return self._matrices.setdefault(key, self._shared_matrices[key])

    def _vector(self, weight: Weight) -> Tensor:
        return torch.from_numpy(weight.floats()).to(self._device)
