"""A tensor of a checkpoint, still in the type and the place that its file gave it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import LoadError


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    dtype: str  # GGUF's name for it: F32, BF16, Q4_K and so on.
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)  # [row, byte]. A vector is one row.
    release: Callable[[], None] = lambda: None  # Gives back the memory that reading `data` took.
    order: NDArray[np.intp] | None = None  # Where each index of the first axis is stored.

    def pieces(self, num_rows: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yields (first row, rows) for a matrix, holding one piece of the file at a time."""
        for first in range(0, self.shape[0], num_rows):
            rows = slice(first, first + num_rows)
            piece = self.data[rows if self.order is None else self.order[rows]]
            yield first, np.ascontiguousarray(piece)
            self.release()

    def part(self, rows: range, columns: range) -> "Weight":
        """A block of a matrix, still unread. `columns` must not cut a quantisation block."""
        start, stop = (
            x * self.data.shape[1] // self.shape[1] for x in (columns.start, columns.stop)
        )
        data, shape = self.data[:, start:stop], (len(rows), len(columns))
        if self.order is None:
            return replace(self, shape=shape, data=data[rows.start : rows.stop])
        return replace(self, shape=shape, data=data, order=self.order[rows.start : rows.stop])

    def floats(self) -> NDArray[np.float32]:
        """The values of a vector."""
        raw = self.data.tobytes()
        if self.dtype == "BF16":
            values = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif self.dtype in ("F32", "F16"):
            values = np.frombuffer(raw, "<f4" if self.dtype == "F32" else "<f2").astype(np.float32)
        else:
            raise LoadError(f"tensor {self.name} has type {self.dtype}; a vector must be floats")
        return values if self.order is None else values[self.order]
