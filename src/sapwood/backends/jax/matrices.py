"""Weight matrices on the devices: floats, or int8 or FP8 codes with a scale for each block.

FP8 and Q8_0 keep their values. Every other quantised type is converted to int8 as it loads.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sapwood.backends.jax.lowering import Builder, Parameter, evened, shaped
from sapwood.backends.jax.target import DType
from sapwood.core.weight import Bytes, Floats, Indices, Weight, as_floats
from sapwood.weights.converted import PIECE_WEIGHTS, dequantized

BLOCK = 32  # Columns that share a scale, at the least.
FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# The int8 code of a block's largest value: a multiple of its stored level, so that none is rounded.
TOP_CODES = {"Q4_0": 120, "Q5_0": 112, "MXFP4": 120}


class Matrices(NamedTuple):
    """A stack of matrices: one for a linear layer, or one for each expert."""

    codes: Any  # [matrix, row, column]
    # With scales, [matrix, block, row], the codes are [matrix, column, row]: a block of columns is
    # then a run of a TPU's tiles, and scaling it moves nothing across lanes.
    scales: Any = None

    def expanded(self, index: Array | int, dtype: DType) -> Array:
        """[row, column]"""
        codes: Array = self.codes[index]
        if self.scales is None:
            return codes
        scales = self.scales[index]
        blocks = codes.reshape(len(scales), -1, codes.shape[1]).astype(np.float32)
        values: Array = (blocks * scales[:, None]).astype(dtype)
        return values.reshape(codes.shape).T

    def multiply(self, x: Array, dtype: DType, index: Array | int = 0) -> Array:
        """x @ matrix.T, in FP32."""
        if self.scales is None or self.scales.shape[1] > 1:
            return _dot(x.astype(dtype), self.expanded(index, dtype).T)
        sums = _dot(x.astype(dtype), self.codes[index].astype(dtype))
        return sums * jnp.asarray(self.scales[index])

    def take_rows(self, ids: Array) -> Array:
        """Of matrices that were loaded as a table."""
        rows: Array = self.codes[0, ids].astype(np.float32)
        if self.scales is None:
            return rows
        return rows * jnp.repeat(self.scales[0, ids], rows.shape[1] // self.scales.shape[2], 1)


def block_size(weight: Weight) -> int:
    return 1 if weight.dtype in FLOAT_TYPES else BLOCK


def add_matrices(
    b: Builder,
    weights: Sequence[Weight],
    rows: Indices | None = None,
    columns: Sequence[range] | None = None,
    *,
    is_table: bool = False,
) -> Parameter:
    """Each rank's `rows` and `columns` of the weights. A table's rows always lie whole."""
    (num_rows, num_columns), size = weights[0].shape, b.target.size
    own_rows = evened([range(num_rows)] * size) if rows is None else rows
    shares = tuple(columns or [range(num_columns)] * size)
    types, width = {x.dtype for x in weights}, max(map(len, shares))
    dtype, block = b.target.dtype, 0
    if not types <= FLOAT_TYPES.keys():
        dtype = np.dtype(jnp.float8_e4m3fn if types == {"FP8"} else np.int8)
        run = math.gcd(*(x.scale_run for x in weights)) if types in ({"FP8"}, {"Q8_0"}) else BLOCK
        block = width if run >= num_columns else math.gcd(run, width, *(x.start for x in shares))
    transposes = bool(block) and not is_table
    shape = len(weights), own_rows.shape[1], width
    shapes = [shape, (*shape[:2], width // block)] if block else [shape]
    dtypes = dtype, np.float32

    def load(rank: int) -> Matrices:
        planes = [np.zeros(x, y) for x, y in zip(shapes, dtypes, strict=False)]
        share, piece_rows = shares[rank], PIECE_WEIGHTS // num_columns + 1
        for index, weight in enumerate(weights):
            for first in range(0, shape[1], piece_rows):
                data = weight.read(own_rows[rank, first : first + piece_rows])
                if block:
                    codes, scales = _quantized(data, weight.dtype, dtype)
                    scales = scales[:, np.asarray(share[::block]) // BLOCK] * weight.scale
                    parts = [codes[:, share.start : share.stop], scales]
                else:
                    values = data.view(FLOAT_TYPES[weight.dtype])[:, share.start : share.stop]
                    parts = [values if weight.scale == 1 else values * np.float32(weight.scale)]
                for plane, part in zip(planes, parts, strict=True):
                    plane[index, first : first + piece_rows, : part.shape[1]] = part
            weight.release()
            if weight.file:
                weight.file.check()
        return Matrices(*(x.swapaxes(1, 2) if transposes else x for x in planes))

    stored = [(n, y, x) if transposes else (n, x, y) for n, x, y in shapes]
    parameter = Parameter(Matrices(*map(shaped, stored, dtypes)), load)
    key = tuple(weights), own_rows.tobytes(), shares, dtype, transposes
    return b.parameters.setdefault(key, parameter)


def _quantized(data: Bytes, stored: str, dtype: DType) -> tuple[NDArray[Any], Floats]:
    """Some rows' codes, and a scale for each `BLOCK` of them."""
    if stored == "Q8_0" or dtype != np.int8:
        scale_type, scale_bytes = ("F16", 2) if stored == "Q8_0" else ("F32", 4)
        blocks = data.reshape(len(data), -1, scale_bytes + BLOCK)
        codes = blocks[..., scale_bytes:].reshape(len(data), -1).view(dtype)
        return codes, as_floats(blocks[..., :scale_bytes], scale_type)[..., 0]
    convert = as_floats if stored in FLOAT_TYPES else dequantized
    values = convert(data, stored).reshape(len(data), -1, BLOCK)
    scales = np.abs(values).max(2) / TOP_CODES.get(stored, 127)
    levels = np.rint(values / scales.clip(min=1e-30)[..., None])
    return levels.astype(np.int8).reshape(len(data), -1), scales


def _dot(x: Array, y: Array) -> Array:
    return jnp.dot(x, y, preferred_element_type=np.float32)
