"""Mixed batches, as pieces of CUDA graphs between the steps that must see each sequence.

    | graph: embed, norm, qkv | attention | graph: out, norm, MLP, norm, qkv | attention | ...

A graph takes a padded number of rows, and the steps between graphs take only the real ones.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor

from sapwood.backends.gpu.lowering import Step
from sapwood.backends.gpu.platform import Platform
from sapwood.backends.gpu.program import Program, Result, Values, run_steps
from sapwood.backends.gpu.step.inputs import BatchInputs
from sapwood.backends.packing import ADAPTER_ROWS, ROPE_AXES, max_adapter_tiles
from sapwood.core.graph import Node

PIECEWISE_SIZES = (8, 16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
# The parts of a batch whose shapes follow from its number of rows. A graph may read only these.
ROW_FIELDS = frozenset(["token_ids", "positions", "rope_positions", "slots", "adapter_tiles"])


@dataclass
class _Piece:
    """Neighbouring steps that are all in a graph, or all outside one."""

    steps: list[tuple[Step, set[Node]]]
    is_captured: bool
    reads: dict[Node, Tensor]  # The buffers that it takes earlier pieces' results from,
    writes: dict[Node, Tensor]  # and those that it leaves its own in.

    def run(self, inputs: BatchInputs, values: Values) -> None:
        num_rows = len(inputs.positions)
        values |= {node: buffer[:num_rows] for node, buffer in self.reads.items()}
        run_steps(self.steps, inputs, values)
        for node, buffer in self.writes.items():
            buffer[:num_rows] = values.pop(node)


class PiecewiseGraphs:
    """Graphs of a program's pieces, for each size. Pieces meet in buffers that all sizes share."""

    def __init__(
        self, program: Program, platform: Platform, sizes: tuple[int, ...], num_adapter_slots: int
    ) -> None:
        self.sizes = sizes
        self._program, self._platform, self._num_slots = program, platform, num_adapter_slots
        largest, zeros = sizes[-1], torch.zeros(0, dtype=torch.int32, device=platform.device)
        self._rows = {
            name: zeros.new_zeros(largest) for name in ("token_ids", "positions", "slots")
        }
        self._rows["rope_positions"] = zeros.new_zeros(largest, ROPE_AXES)
        num_tiles = max_adapter_tiles(largest, num_adapter_slots)
        self._adapter_tiles = zeros.new_zeros(num_tiles, 1 + ADAPTER_ROWS)
        self._pieces: list[_Piece] = []
        self._captured_fields: set[str] = set()
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}

    def run(self, inputs: BatchInputs) -> Result:
        """As `Program.run`, for a batch that has no more rows than the largest size."""
        self._pieces = self._pieces or self._cut(inputs)
        size = self.sizes[bisect_left(self.sizes, len(inputs.positions))]
        self._copy_rows(inputs, size)
        values: Values = {}
        for index, piece in enumerate(self._pieces):
            if not piece.is_captured:
                piece.run(inputs, values)
                continue
            if (size, index) not in self._replays:
                self._replays[size, index] = self._capture(piece, size)
            self._replays[size, index]()
        return self._program.result(values)

    def _copy_rows(self, inputs: BatchInputs, size: int) -> None:
        """Padding rows keep an earlier batch's tokens, but have no slot and no adapter."""
        num_rows = len(inputs.positions)
        for name in self._captured_fields & self._rows.keys():
            self._rows[name][:num_rows] = getattr(inputs, name)
        if "slots" in self._captured_fields:
            self._rows["slots"][num_rows:size].fill_(-1)
        if self._num_slots:
            self._adapter_tiles.fill_(-1)[: len(inputs.adapter_tiles[0])] = inputs.adapter_tiles[0]

    def _capture(self, piece: _Piece, size: int) -> Callable[[], None]:
        parts: dict[str, Any] = {x.name: None for x in fields(BatchInputs)}
        parts |= {name: rows[:size] for name, rows in self._rows.items()}
        tiles = self._adapter_tiles[: max_adapter_tiles(size, self._num_slots)]
        parts["adapter_tiles"] = tiles, None
        inputs = BatchInputs(**parts)  # A step that read any other part would fail here.
        return self._platform.capture(lambda: piece.run(inputs, {}))

    def _cut(self, inputs: BatchInputs) -> list[_Piece]:
        """Runs the program once, to see what each step reads of the batch, and what it makes."""
        watched, names = _watch(inputs)
        values: Values = {}
        kinds: dict[Node, tuple[torch.Size, torch.dtype]] = {}
        flags = []
        for step, dead in self._program.steps:
            names.clear()
            run_steps([(step, dead)], watched, values)
            kinds |= {x: (values[x].shape[1:], values[x].dtype) for x in step.outputs}
            is_special = any(x.keeps_state or x.is_per_output for x in step.outputs)
            flags.append(names <= ROW_FIELDS and not is_special and not step.waits)
            self._captured_fields |= names if flags[-1] else set()
        pairs = zip(self._program.steps, flags, strict=True)
        pieces = [
            _Piece([step for step, _ in run], is_captured, {}, {})
            for is_captured, run in groupby(pairs, key=lambda pair: pair[1])
        ]
        pieces.append(_Piece([], False, {}, {}))  # It reads the program's results.
        self._connect(pieces, self._program.results, kinds)
        return pieces

    def _connect(
        self,
        pieces: list[_Piece],
        results: set[Node],
        kinds: dict[Node, tuple[torch.Size, torch.dtype]],
    ) -> None:
        """Gives a buffer to each tensor that enters or leaves a graph, until its last reader."""
        needs = [{x for step, _ in piece.steps for x in step.inputs} for piece in pieces[:-1]]
        readers: dict[Node, list[int]] = {}
        for index, nodes in enumerate([*needs, results]):
            for node in nodes:
                readers.setdefault(node, []).append(index)
        buffers: dict[tuple[object, int], Tensor] = {}
        busy_until: dict[tuple[object, int], int] = {}
        for index, piece in enumerate(pieces):
            for node in (x for step, _ in piece.steps for x in step.outputs):
                later = [i for i in readers.get(node, ()) if i > index]
                if not later or not any(pieces[i].is_captured for i in (index, *later)):
                    continue
                keys = ((kinds[node], i) for i in count())
                key = next(x for x in keys if busy_until.get(x, -1) < index)
                if key not in buffers:
                    shape, dtype = kinds[node]
                    buffers[key] = self._adapter_tiles.new_zeros(
                        self.sizes[-1], *shape, dtype=dtype
                    )
                piece.writes[node], busy_until[key] = buffers[key], later[-1]
                for i in later:
                    pieces[i].reads[node] = buffers[key]


def _watch(inputs: BatchInputs) -> tuple[BatchInputs, set[str]]:
    """A copy of `inputs`, and the set to which it adds the name of each attribute that is read."""
    names: set[str] = set()

    class Watched(BatchInputs):
        def __getattribute__(self, name: str) -> Any:
            names.add(name)
            return super().__getattribute__(name)

    return Watched(**vars(inputs)), names
