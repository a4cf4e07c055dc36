"""Products and activations in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sapwood.backends.gpu.matrices.adapters import StackedLora
from sapwood.backends.gpu.matrices.matrix import PIECE_WEIGHTS, Matrix
from sapwood.core.ops.products import Activation, ClampedSwiglu, MlpActivation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
    "softplus": functional.softplus,
}
FP8_MAX = 448.0
LEAST_SCALE = 1e-20  # For a row of zeros.


class HiddenActivation(NamedTuple):
    """An MLP's activation, as a part of one of its products."""

    kind: MlpActivation
    is_gated: bool  # Whether its input is a gate's columns, and then as many of an up's.

    def parts(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(2, 1) if self.is_gated else (x,)


class PlainProducts:
    @property
    def has_fp8_products(self) -> bool:
        """Whether `multiply_fp8` is a faster way to multiply by FP8 weights."""
        return False

    def multiply(
        self,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: HiddenActivation | None = None,
    ) -> Tensor:
        """activation(x @ matrix.T + bias)"""
        return self._activated(_linear(x, matrix, bias, range(matrix.num_rows)), activation)

    def multiply_groups(
        self,
        x: Tensor,
        matrices: Matrix,
        ends: Tensor,
        x_rows: Tensor | None = None,
        bias: Tensor | None = None,
        activation: HiddenActivation | None = None,
    ) -> Tensor:
        """As `multiply`, where the rows of x[x_rows] up to ends[i] meet the ith stacked matrix.

        Rows past the last end are left as anything at all.
        """
        x, size = x if x_rows is None else x[x_rows], matrices.num_rows // len(ends)
        products = x.new_empty(len(x), size)
        for i, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start < end:
                own = range(i * size, (i + 1) * size)
                products[start:end] = _linear(x[start:end], matrices, bias, own)
        return self._activated(products, activation)

    def multiply_heads(self, x: Tensor, matrices: Matrix) -> Tensor:
        """Each head of a row meets its own one of some stacked matrices."""
        dim = matrices.num_columns
        heads = x.reshape(len(x), x.shape[1] // dim, dim).transpose(0, 1)
        stack = matrices.expanded(x.dtype).view(len(heads), -1, dim)
        return (heads @ stack.mT).transpose(0, 1).reshape(len(x), matrices.num_rows)

    def round_to_fp8(
        self, x: Tensor, activation: HiddenActivation | None = None
    ) -> tuple[Tensor, Tensor]:
        return to_fp8(self._activated(x, activation))

    def multiply_fp8(
        self, codes: Tensor, scales: Tensor, matrix: Matrix, bias: Tensor | None = None
    ) -> Tensor:
        """As `multiply`, for what `round_to_fp8` gave. The result is in BF16."""
        return self.multiply((codes.float() * scales).bfloat16(), matrix, bias)

    def take_rows(self, matrix: Matrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return matrix.rows(ids).to(dtype)

    def add_lora(self, x: Tensor, out: Tensor, lora: StackedLora, tiles: Tensor) -> None:
        """Adds to each row of `out` its own adapter's LoRA product."""
        for slot, *padded in tiles.tolist():
            if rows := [row for row in padded if row >= 0]:
                out[rows] += x[rows] @ lora.a[slot].T @ lora.b[slot]

    def activate(self, kind: MlpActivation, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if isinstance(kind, ClampedSwiglu):
            assert up is not None
            x, up = gate.float().clamp(max=kind.limit), up.float().clamp(-kind.limit, kind.limit)
            return (x * (x * kind.alpha).sigmoid() * (up + kind.up_offset)).to(gate.dtype)
        x = ACTIVATIONS[kind](gate.float())
        return (x if up is None else x * up).to(gate.dtype)

    def _activated(self, x: Tensor, activation: HiddenActivation | None) -> Tensor:
        return self.activate(activation.kind, *activation.parts(x)) if activation else x


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and a column with the FP32 scale of each row."""
    scales = (x.float().abs().amax(1, keepdim=True) * (1 / FP8_MAX)).clamp(min=LEAST_SCALE)
    return (x / scales).to(torch.float8_e4m3fn), scales


def _linear(x: Tensor, matrix: Matrix, bias: Tensor | None, rows: range) -> Tensor:
    """With some rows of a matrix. A quantised one is expanded a piece at a time."""
    step = PIECE_WEIGHTS // matrix.num_columns + 1 if matrix.format else len(rows)
    products = []
    for piece in (rows[first : first + step] for first in range(0, len(rows), step)):
        own = None if bias is None else bias[piece.start : piece.stop]
        products.append(functional.linear(x, matrix.expanded(x.dtype, piece), own))
    return torch.cat(products, 1) if len(products) > 1 else products[0]
