"""What programs are compiled for, and how arrays of any length reach a program of one shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from sapwood.core.options import EngineOptions

AXIS = "ranks"
NOWHERE = 1 << 30  # An index past the end of any array. A write to it is dropped.
LANES = 128  # A TPU lays out an array's last axis in runs of this many.
FP8_TYPES = {"fp8": jnp.float8_e4m3fn, "fp8_e4m3": jnp.float8_e4m3fn, "fp8_e5m2": jnp.float8_e5m2}
PIECE_ENTRIES = 1024  # Of a list of changes to a table, in one call.

DType = np.dtype[Any]
Compiled = Callable[..., Any]


@dataclass(frozen=True)
class Target:
    """A mesh with one axis, and the types that a model has on it."""

    mesh: Mesh | AbstractMesh
    is_tpu: bool
    dtype: DType  # Of unquantised weights, and of the inputs of products. All else is FP32.
    cell_dtype: DType  # Of cached keys and values.
    has_kernels: bool  # Whether Pallas kernels run where they fit.

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh, options: EngineOptions) -> "Target":
        is_tpu = options.device == "tpu"
        is_bfloat16 = options.dtype == "bfloat16" or (options.dtype == "auto" and is_tpu)
        dtype = np.dtype(jnp.bfloat16 if is_bfloat16 else np.float32)
        cell_dtype = np.dtype(FP8_TYPES.get(options.kv_cache_dtype, dtype))
        return cls(mesh, is_tpu, dtype, cell_dtype, has_kernels=is_tpu and is_bfloat16)

    @property
    def size(self) -> int:
        return int(self.mesh.size)

    @property
    def devices(self) -> list[Any]:
        assert isinstance(self.mesh, Mesh)
        return list(self.mesh.devices)

    def memory(self) -> dict[str, int] | None:
        """JAX's figures for the first device. The CPU has none."""
        stats: dict[str, int] | None = self.devices[0].memory_stats()
        return stats

    def sharding(self, *axes: str | None) -> NamedSharding:
        """With no axes, every rank holds the whole array."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))  # type: ignore[no-untyped-call]

    def abstract(self, *shape: int, dtype: Any = np.int32, axes: tuple[Any, ...] = ()) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(*axes))  # type: ignore[no-untyped-call]

    def compile(
        self, function: Compiled, *arguments: Any, donate: int | None = None, result: Any = None
    ) -> Compiled:
        """Ahead of time: the program refuses other shapes, so nothing compiles while serving."""
        donated = () if donate is None else donate
        jitted = jax.jit(function, donate_argnums=donated, out_shardings=result or self.sharding())
        return jitted.lower(*arguments).compile()


def zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def pad_to(x: jax.Array, *shape: int) -> jax.Array:
    """Adds zeros at the ends of the first axes."""
    sizes = zip((*shape, *x.shape[len(shape) :]), x.shape, strict=True)
    return jnp.pad(x, [(0, new - old) for new, old in sizes])


def in_pieces(size: int, *arrays: NDArray[Any]) -> Iterator[list[NDArray[Any]]]:
    """Cuts arrays into pieces of `size` rows. The first has indices, padded with NOWHERE."""
    for first in range(0, len(arrays[0]), size):
        pieces = [np.zeros((size, *x.shape[1:]), x.dtype) for x in arrays]
        pieces[0][:] = NOWHERE
        for piece, x in zip(pieces, arrays, strict=True):
            piece[: len(x) - first] = x[first : first + size]
        yield pieces


def set_rows(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return table.at[rows].set(values, mode="drop")
