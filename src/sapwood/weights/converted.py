"""Weights that are made from others, a few rows at a time, as a backend loads them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sapwood.core.weight import Bytes, Indices, Weight, as_floats

PIECE_WEIGHTS = 1 << 20  # How many weights to convert at once: each takes several words.
FLOAT_TYPES = ("F32", "F16", "BF16")


def converted(
    source: Weight,
    dtype: str,
    shape: tuple[int, int],
    row_bytes: int,
    convert: Callable[[Indices], NDArray[np.generic]],
) -> Weight:
    """A lazily computed weight. `convert` takes some rows' indices, and gives their bytes."""

    def compute(rows: Indices) -> Bytes:
        result, step = np.empty((len(rows), row_bytes), np.uint8), PIECE_WEIGHTS // shape[1] + 1
        for first in range(0, len(rows), step):
            piece = np.ascontiguousarray(convert(rows[first : first + step]))
            result[first : first + step] = piece.view(np.uint8).reshape(-1, row_bytes)
        return result

    size = np.broadcast_to(np.uint8(0), (shape[0], row_bytes))
    return Weight(
        source.name, dtype, shape, size, source.release, compute=compute, file=source.file
    )


def transposed(weight: Weight) -> Weight:
    """The transpose of a matrix of floats."""
    values, (rows, columns) = (
        weight.data.view(f"u{4 if weight.dtype == 'F32' else 2}"),
        weight.shape,
    )
    return converted(
        weight, weight.dtype, (columns, rows), rows * values.itemsize, lambda x: values.T[x]
    )


def quantized(weight: Weight, dtype: str) -> Weight:
    """A matrix rounded as llama.cpp would round it. Its rows must be whole blocks of floats."""
    import gguf

    kind, (rows, columns) = gguf.GGMLQuantizationType[dtype], weight.shape
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def convert(indices: Indices) -> Bytes:
        values = as_floats(weight.read(indices), weight.dtype)
        return gguf.quantize(values * np.float32(weight.scale), kind)

    return converted(weight, dtype, (rows, columns), columns // block * block_bytes, convert)
