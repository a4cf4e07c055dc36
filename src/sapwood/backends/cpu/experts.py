"""One layer's router and experts on the CPU, for a model whose other ops run on a card."""

import numpy as np

from sapwood.backends.cpu import _native
from sapwood.backends.cpu.lowering import lower
from sapwood.backends.cpu.matrices import MatrixLoader
from sapwood.core.batch import UNUSED_SAMPLE, Chunk
from sapwood.core.graph import Graph
from sapwood.core.ops import Ops
from sapwood.core.ops.experts import Experts, Route
from sapwood.core.weight import Floats

# A program keeps the working memory of its largest batch, and there is one for each layer. So a
# batch of more rows than this gets a program that is freed after it.
MAX_KEPT_ROWS = 32


class CpuExperts:
    """Call it with rows that have the experts' input, and then their router's logits."""

    def __init__(self, node: Experts, device: _native.Device, weights: MatrixLoader) -> None:
        source, route = node.inputs
        assert isinstance(route, Route)
        ops, widths = Ops(), (source.width, route.num_experts)
        x, logits = ops.split(ops.input_embeddings(sum(widths)), *widths)
        result = ops.output_rows(ops.experts(x, ops.route(logits, route.spec), node.mlps))
        self._graph, self._device, self._weights = Graph(ops.nodes, result), device, weights
        self._kept = self._new_program()

    def __call__(self, rows: Floats, token_ids: list[int]) -> Floats:
        """Only a router that has a table reads the ids."""
        program = self._kept if len(rows) <= MAX_KEPT_ROWS else self._new_program()
        page_ids = [0] * -(-len(rows) // _native.PAGE_TOKENS)  # No op here touches a page.
        chunk = Chunk(token_ids, 0, page_ids, [UNUSED_SAMPLE] * len(rows))
        chunk.input_embeddings = [(0, np.ascontiguousarray(rows))]
        return program.forward([chunk])

    def _new_program(self) -> _native.Program:
        lower(self._graph, program := _native.Program(self._device, False, False), self._weights)
        program.allocate_pages(1)
        return program
