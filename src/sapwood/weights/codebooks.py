"""The tables that the IQ and FP4 types index, as the `gguf` package defines them."""

import functools

import numpy as np
from numpy.typing import NDArray


@functools.cache
def codebook(dtype: str) -> NDArray[np.int8]:
    """[entry, value], or [entry] for types that code each value by itself. Empty for the others."""
    if not dtype.startswith("IQ") and not dtype.endswith("FP4"):
        return np.zeros(0, np.int8)
    from gguf import quants

    kind = getattr(quants, "IQ4_NL" if dtype == "IQ4_XS" else dtype)
    if hasattr(kind, "kvalues"):
        return np.array(kind.kvalues, np.int8)
    kind.init_grid()
    return np.array(kind.grid, np.int8).reshape(kind.grid_shape)
