"""`Ops` on the CPU: each call is recorded in a native program, and a tensor is a number."""

from collections.abc import Sequence

import numpy as np

from sapwood.backends.cpu import _native
from sapwood.core.errors import LoadError
from sapwood.core.ops import Linear, LoraTarget, Mlp, Rope
from sapwood.core.weight import Weight, WeightFile
from sapwood.weights.codebooks import codebook

PIECE_BYTES = 16 << 20  # Of a file, held in memory beside its packed copy.


Matrices = dict[tuple[Weight, Weight | None], _native.Matrix]


class Recorder:
    def __init__(
        self,
        device: _native.Device,
        matrices: Matrices | None = None,
        *,
        int8_cache: bool = False,
        is_encoder: bool = False,
        maps: bool = False,
    ) -> None:
        """If it `maps`, weights stay in their files, and are packed anew for each use."""
        self._maps = maps
        self.program = _native.Program(device, int8_cache, is_encoder)
        self.sites: dict[LoraTarget, _native.Matrix] = {}
        self.files: set[WeightFile] = set()
        self._device = device
        self._matrices = {} if matrices is None else matrices
        self._angles: dict[Rope, int] = {}

    def input_embeddings(self, width: int, otherwise: int | None = None) -> int:
        return self.program.input_embeddings(width, -1 if otherwise is None else otherwise)

    def hidden_states(self, x: int) -> None:
        self.program.hidden_states(x)

    def concatenate(self, *parts: int) -> int:
        return self.program.concatenate(parts)

    def embed(self, table: Weight, *, by_position: bool = False) -> int:
        return self.program.embed(self._matrix(Linear(table)), by_position)

    def layer_norm(self, x: int, weight: Weight, bias: Weight, eps: float) -> int:
        return self.program.layer_norm(x, weight.floats().tolist(), bias.floats().tolist(), eps)

    def scale(self, x: int, factor: float) -> int:
        return self.program.scale(x, factor)

    def soft_cap(self, x: int, limit: float) -> int:
        return self.program.soft_cap(x, limit)

    def take_columns(self, x: int, order: Sequence[int]) -> int:
        return self.program.take_columns(x, order)

    def rms_norm(self, x: int, weight: Weight, eps: float) -> int:
        return self.program.rms_norm(x, weight.floats().tolist(), eps)

    def add(self, a: int, b: int) -> int:
        return self.program.add(a, b)

    def linear(self, x: int, *layers: Linear) -> list[int]:
        return self.program.linear(x, [self._matrix(layer) for layer in layers])

    def mlp(self, x: int, mlp: Mlp) -> int:
        return self.program.mlp(x, self._mlps([mlp]))

    def experts(
        self, x: int, logits: int, experts: Sequence[Mlp], top_k: int, renormalizes: bool
    ) -> int:
        routing = self.program.route(logits, top_k, renormalizes)
        return self.program.experts(x, routing, self._mlps(experts))

    def rope(self, x: int, rope: Rope) -> int:
        if rope not in self._angles:
            self._angles[rope] = self.program.rope_angles(rope.inverse_frequencies, rope.magnitude)
        return self.program.rope(x, self._angles[rope])

    def attention(
        self,
        q: int,
        k: int,
        v: int,
        *,
        head_dim: int,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
    ) -> int:
        return self.program.attention(q, k, v, head_dim, scale, window or 0, soft_cap or 0)

    def output_rows(self, x: int) -> int:
        return self.program.output_rows(x)

    def _mlps(self, mlps: Sequence[Mlp]) -> _native.Mlps:
        widening = [*(mlp.gate for mlp in mlps), *(mlp.up for mlp in mlps if mlp.up)]
        matrices = [self._matrix(x) for x in widening], [self._matrix(mlp.down) for mlp in mlps]
        return _native.Mlps(*matrices, _native.Nonlinearity[mlps[0].activation])

    def _matrix(self, layer: Linear) -> _native.Matrix:
        if (key := (layer.weight, layer.bias)) not in self._matrices:
            self._matrices[key] = self._load(*key)
        if layer.weight.file:
            self.files.add(layer.weight.file)
        if layer.site:
            self.sites[layer.site] = self._matrices[key]
        return self._matrices[key]

    def _load(self, weight: Weight, bias: Weight | None) -> _native.Matrix:
        (rows, columns), table = weight.shape, codebook(weight.dtype).ravel().view(np.uint32)
        values = bias.floats().tolist() if bias else []
        try:
            matrix = _native.Matrix(
                self._device, weight.dtype, rows, columns, values, table.tolist()
            )
        except ValueError as error:
            raise LoadError(f"cannot load tensor {weight.name}: {error}") from None
        if weight.scale != 1:
            matrix.set_scale(weight.scale)
        if self._maps and weight.compute is None:
            matrix.map(weight.data, [] if weight.order is None else weight.order.tolist())
            return matrix
        num_panels = PIECE_BYTES // (weight.data.shape[1] * _native.PANEL_ROWS) + 1
        for first_row, piece in weight.pieces(num_panels * _native.PANEL_ROWS):
            matrix.fill(first_row, piece)
        return matrix
