"""`Ops` on the CPU: each call is recorded in a native program, and a tensor is a number."""

from sapwood.backends.cpu import _native
from sapwood.core.errors import LoadError
from sapwood.core.ops import Linear, Rope
from sapwood.core.weight import Weight

PIECE_BYTES = 16 << 20  # Of a file, held in memory beside its packed copy.


class Recorder:
    def __init__(self, device: _native.Device, *, int8_cache: bool = False) -> None:
        self.program = _native.Program(device, int8_cache)
        self._device = device
        self._matrices: dict[Linear, _native.Matrix] = {}
        self._angles: dict[Rope, int] = {}

    def embed(self, table: Weight) -> int:
        return self.program.embed(self._matrix(Linear(table)))

    def rms_norm(self, x: int, weight: Weight, eps: float) -> int:
        return self.program.rms_norm(x, weight.floats().tolist(), eps)

    def add(self, a: int, b: int) -> int:
        return self.program.add(a, b)

    def linear(self, x: int, *layers: Linear) -> list[int]:
        return self.program.linear(x, [self._matrix(layer) for layer in layers])

    def gated_mlp(self, x: int, gate: Linear, up: Linear, down: Linear) -> int:
        return self.program.gated_mlp(x, self._matrix(gate), self._matrix(up), self._matrix(down))

    def rope(self, x: int, rope: Rope) -> int:
        if rope not in self._angles:
            self._angles[rope] = self.program.rope_angles(rope.inverse_frequencies, rope.magnitude)
        return self.program.rope(x, self._angles[rope])

    def attention(
        self, q: int, k: int, v: int, *, head_dim: int, scale: float, window: int | None
    ) -> int:
        return self.program.attention(q, k, v, head_dim, scale, window or 0)

    def output_rows(self, x: int) -> int:
        return self.program.output_rows(x)

    def _matrix(self, layer: Linear) -> _native.Matrix:
        if layer not in self._matrices:
            weight, bias = layer.weight, layer.bias.floats().tolist() if layer.bias else []
            num_rows, num_columns = weight.shape
            try:
                matrix = _native.Matrix(self._device, weight.dtype, num_rows, num_columns, bias)
            except ValueError as error:
                raise LoadError(f"cannot load tensor {weight.name}: {error}") from None
            num_panels = PIECE_BYTES // (weight.data.shape[1] * _native.PANEL_ROWS) + 1
            for first_row, rows in weight.pieces(num_panels * _native.PANEL_ROWS):
                matrix.fill(first_row, rows)
            self._matrices[layer] = matrix
        return self._matrices[layer]
