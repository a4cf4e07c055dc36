"""The device's half of a forward pass: under one graph, under pieces of graphs, or eagerly."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sapwood.backends.gpu.platform import Platform
from sapwood.backends.gpu.program import Program, Result
from sapwood.backends.gpu.step.graphs import DecodeGraphs, graph_sizes
from sapwood.backends.gpu.step.inputs import BatchInputs
from sapwood.backends.gpu.step.packing import PackedBatch, StepLimits
from sapwood.backends.gpu.step.piecewise import PIECEWISE_SIZES, PiecewiseGraphs


class ModelRunner:
    """Holds the page tables on the device, and the graphs that read them."""

    def __init__(
        self,
        program: Program,
        platform: Platform,
        resolve: Callable[[Tensor], Tensor],
        limits: StepLimits,
        piecewise_rows: int = 0,
    ) -> None:
        """`resolve` fills in placeholders. A graph is captured when it is first used."""
        self._program, self._platform, self._resolve = program, platform, resolve
        num_words = limits.new_tables().num_words
        self._page_ids = torch.zeros(num_words, dtype=torch.int32, device=platform.device)
        self.graphs: DecodeGraphs | None = None
        self.pieces: PiecewiseGraphs | None = None
        if limits.graph_sizes:
            width = program.hidden_states_node.width if program.hidden_states_node else 0
            self.graphs = DecodeGraphs(self._forward, platform, limits, self._page_ids, width)
        if piecewise_rows:
            sizes = graph_sizes(piecewise_rows, PIECEWISE_SIZES)
            self.pieces = PiecewiseGraphs(program, platform, sizes, limits.num_adapter_slots)

    def run(self, batch: PackedBatch, received: Tensor | None, *, eager: bool = False) -> Result:
        """Logits for each sample, and the hidden states. Both last until the next run.

        `received` has every token's input embeddings, from the stage before.
        """
        logits, hidden_states = self._run(batch, received, eager)
        if hidden_states is not None and (node := self._program.hidden_states_node):
            num_rows = batch.num_samples if node.is_per_output else batch.num_tokens
            hidden_states = hidden_states[:num_rows]
        return logits[: batch.num_samples].contiguous(), hidden_states

    def _run(self, batch: PackedBatch, received: Tensor | None, eager: bool) -> Result:
        upload, packed, embeddings = self._platform.upload, batch.sections, None
        _, page_ids = packed.split_last(words := upload(packed.words))
        if batch.is_resident:
            if len(page_ids):
                indices, values = page_ids.view(2, -1)
                self._page_ids.index_copy_(0, indices.long(), values)
            page_ids = self._page_ids
        if received is not None:
            embeddings = torch.arange(len(received), device=received.device), received
        elif batch.input_embeddings:
            tokens, rows = map(upload, batch.input_embeddings)
            embeddings = tokens, rows.view(torch.float32)
        if batch.graph_size and self.graphs and not eager:
            return self.graphs.run(batch.graph_size, packed, words, embeddings)
        views = [*packed.views(words)[:-1], page_ids]
        inputs = BatchInputs.from_views(views, batch.tile_tokens, packed.prefills)
        inputs = replace(inputs, input_embeddings=embeddings)
        if self.pieces and 0 < len(inputs.positions) <= self.pieces.sizes[-1] and not eager:
            return self.pieces.run(self._resolved(inputs))
        return self._forward(inputs)

    def _forward(self, inputs: BatchInputs) -> Result:
        return self._program.run(self._resolved(inputs))

    def _resolved(self, inputs: BatchInputs) -> BatchInputs:
        return replace(inputs, token_ids=self._resolve(inputs.token_ids))
