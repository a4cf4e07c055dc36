"""The pool of pages: one array, [unit, token, slot, lane], which every step takes and gives back.

XLA cannot view one buffer in two shapes, and every kind of state shares the pool. So a page is a
run of equal *units*, each shaped as the ragged paged attention kernel wants a page: its slots are
the keys and values of each head in turn. A layer of another shape, or a recurrent state, is spread
over as many units as it needs.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sapwood.backends.jax.target import LANES, NOWHERE, Target, pad_to, round_up
from sapwood.backends.state_groups import StateGroups, place_layers
from sapwood.core.errors import LoadError
from sapwood.core.ops.attention import Attention
from sapwood.core.state import PAGE_TOKENS, StateLayout


class HeadShape(NamedTuple):
    """Of one rank's keys and values for a token."""

    num_heads: int
    key_dim: int
    value_dim: int

    @property
    def num_cells(self) -> int:
        return self.num_heads * (self.key_dim + self.value_dim)


class LayerCache(NamedTuple):
    """An attention layer's place in the pages of its group."""

    shape: HeadShape
    stored: HeadShape  # With the kernel's padding.
    group: int
    units: range
    uses_kernel: bool


class Pages:
    """Where each stateful layer lies in the pool, and the traced code that reads and writes it."""

    def __init__(
        self,
        target: Target,
        num_kv_heads: Mapping[Attention, int],
        groups: StateGroups,
        is_encoder: bool,
    ) -> None:
        """An encoder's keys are dead after their layer, so all its layers share one place."""
        self.is_encoder, self._groups, self._state_units = is_encoder, groups, 0
        self.cell_dtype, size = target.cell_dtype, target.cell_dtype.itemsize
        self._bits = np.dtype(f"uint{8 * size}")
        # XLA's CPU device would widen a whole array of narrow floats to write to it.
        self.dtype = self.cell_dtype if target.has_kernels else self._bits
        shapes = {x: HeadShape(n, x.spec.head_dim, x.heads.dim) for x, n in num_kv_heads.items()}
        fitting = [x for x in shapes if target.has_kernels and not is_encoder and _fits_kernel(x)]
        padded = shapes | {x: _kernel_shape(shapes[x], size) for x in fitting}
        smallest = min(padded, key=lambda x: padded[x].num_cells, default=None)
        lanes = padded[smallest].num_cells if smallest else LANES
        self.unit_shape = 1, round_up(lanes, LANES if target.is_tpu else 4)
        if smallest and smallest in fitting:
            self.unit_shape = 2 * padded[smallest].num_heads, padded[smallest].key_dim

        self.layers: dict[Attention, LayerCache] = {}
        ends: dict[int, int] = {}
        for node, shape in shapes.items():
            own, group = padded[node], groups.group(node)
            uses_kernel = node in fitting and (2 * own.num_heads, own.key_dim) == self.unit_shape
            stored, first = own if uses_kernel else shape, 0 if is_encoder else ends.get(group, 0)
            ends[group] = first + -(-stored.num_cells // math.prod(self.unit_shape))
            units = range(first, ends[group])
            self.layers[node] = LayerCache(shape, stored, group, units, uses_kernel)
        self.page_units = max((x.units.stop for x in self.layers.values()), default=1)
        self._unit_bytes = PAGE_TOKENS * math.prod(self.unit_shape) * size
        self.rank_page_bytes = self.page_units * self._unit_bytes
        all_ranks = target.size * self._unit_bytes
        sizes = [(x.group, len(x.units) * all_ranks) for x in self.layers.values()]
        self.ungrouped_page = place_layers(sizes)

    @property
    def state_layout(self) -> StateLayout:
        return StateLayout(self._groups.windows, -(-self._state_units // self.page_units))

    def add_state(self, num_floats: int) -> range:
        """Makes room for a recurrent layer, and returns its units in a state."""
        if self.cell_dtype.itemsize == 1:
            raise LoadError("the jax backend has no --kv-cache-dtype fp8 with recurrent layers")
        first = self._state_units
        self._state_units += -(-4 * num_floats // self._unit_bytes)
        return range(first, self._state_units)

    def write_tokens(
        self, pool: Array, layer: LayerCache, slots: Array, keys: Array, values: Array
    ) -> Array:
        """Takes [token, head, dimension]."""
        count, (num_heads, *dims) = len(slots), layer.stored
        if self.cell_dtype.itemsize == 1:
            largest = float(jnp.finfo(self.cell_dtype).max)  # type: ignore[no-untyped-call]
            keys, values = keys.clip(-largest, largest), values.clip(-largest, largest)
        parts = [pad_to(x, count, num_heads, n) for x, n in zip((keys, values), dims, strict=True)]
        cells = jnp.concatenate(parts, 2).astype(self.cell_dtype).reshape(count, -1)
        cells = pad_to(cells, count, len(layer.units) * math.prod(self.unit_shape))
        cells = lax.bitcast_convert_type(cells, self.dtype).reshape(count, -1, *self.unit_shape)
        units = jnp.where(slots[:, None] < 0, NOWHERE, self._units(layer, slots // PAGE_TOKENS))
        return pool.at[units, slots[:, None] % PAGE_TOKENS].set(cells, mode="drop")

    def read_tokens(self, pool: Array, layer: LayerCache, page_ids: Array) -> tuple[Array, Array]:
        """Keys and values, [token, head, dimension]. A page that does not exist has anything."""
        units = pool.at[self._units(layer, page_ids)].get(mode="clip")
        cells = units.swapaxes(1, 2).reshape(len(page_ids) * PAGE_TOKENS, -1)
        cells = lax.bitcast_convert_type(cells[:, : layer.stored.num_cells], self.cell_dtype)
        num_heads, key_dim, value_dim = layer.shape
        heads = cells.reshape(len(cells), layer.stored.num_heads, -1)[:, :num_heads]
        return heads[..., :key_dim], heads[..., layer.stored.key_dim :][..., :value_dim]

    def write_state(self, pool: Array, units: Array, floats: Array) -> Array:
        """16-bit cells hold the floats' high halves, and then their low halves."""
        words = pad_to(floats, len(units) * self._unit_bytes // 4).view(np.uint32)
        if self._bits.itemsize == 2:
            words = jnp.concatenate([words >> 16, words & 0xFFFF]).astype(np.uint16)
        return pool.at[units].set(words.view(self.dtype).reshape(-1, *pool.shape[1:]))

    def read_state(self, pool: Array, units: Array) -> Array:
        words = pool.at[units].get(mode="clip").view(self._bits).astype(np.uint32).ravel()
        if self._bits.itemsize == 2:
            high, low = jnp.split(words, 2)
            words = high << 16 | low
        return words.view(np.float32)

    def state_units(self, tables: Array, table: Array, place: range) -> Array:
        """A layer's units in the pool, for the state whose pages are listed from `table` on."""
        pages, within = np.divmod(np.asarray(place), self.page_units)
        return tables[table + pages] * self.page_units + within

    def _units(self, layer: LayerCache, page_ids: Array) -> Array:
        return page_ids[:, None] * self.page_units + np.asarray(layer.units)


def _fits_kernel(node: Attention) -> bool:
    return not (node.spec.sinks or node.spec.relative_bias or len(node.inputs) > 3)


def _kernel_shape(shape: HeadShape, cell_bytes: int) -> HeadShape:
    """The kernel wants whole runs of lanes, and slots that fill 1, 2, 4 or n * 8 32-bit words."""
    num_words = -(-2 * shape.num_heads * cell_bytes // 4)
    num_words = round_up(num_words, 8) if num_words > 4 else 1 << (num_words - 1).bit_length()
    dim = round_up(max(shape.key_dim, shape.value_dim), LANES)
    return HeadShape(num_words * 2 // cell_bytes, dim, dim)
