"""The pool of pages on the device. A page is one run of bytes, so it is copied in one piece."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.backends.packing import PAGE_TOKENS
from sapwood.backends.state_groups import FULL_GROUP, place_layers
from sapwood.core.state import LayerPlace, UngroupedPage

ALIGNMENT = 256


class LayerCache(NamedTuple):
    """An attention layer's part of every page: views whose first stride is a whole page's."""

    cells: Tensor  # [page, key or value, head, token, dimension]
    scales: Tensor | None  # For cells of int8: [page, key or value, head, token]


class LayerState(NamedTuple):
    """A recurrent layer's part of a state, which is an array of FP32 that runs on across pages."""

    pool: Tensor  # [page, float]
    first: int  # The index of the layer's first float in that array.


class Pages:
    """The device's page pool, and each stateful layer's place in it."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, *, is_encoder: bool = False
    ) -> None:
        """An encoder's keys are dead after their layer, so all its layers share one place."""
        self.is_encoder = is_encoder
        self.layers: list[LayerCache] = []
        self._dtype, self._state_floats = dtype, 0
        self._shapes: list[tuple[int, ...]] = []
        self._sizes: list[tuple[int, int]] = []  # Each layer's group and bytes.
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def add_layer(self, num_heads: int, dim: int, group: int = FULL_GROUP) -> int:
        """Makes room for an attention layer, and returns its index in `layers`."""
        head_bytes = dim * self._dtype.itemsize + 4 * (self._dtype == torch.int8)
        self._shapes.append((2, num_heads, PAGE_TOKENS, dim))
        self._sizes.append((group, 2 * num_heads * PAGE_TOKENS * head_bytes))
        return len(self._shapes) - 1

    def add_state(self, num_floats: int) -> int:
        """Makes room for a recurrent layer, and returns the argument of `state` for it."""
        self._state_floats += num_floats
        return self._state_floats - num_floats

    def state(self, first: int) -> LayerState:
        return LayerState(self._bytes.view(torch.float32), first)

    @property
    def ungrouped_page(self) -> UngroupedPage:
        return place_layers(self._sizes, ALIGNMENT)

    @property
    def page_bytes(self) -> int:
        ends = [self._offset(x) + x.num_bytes for x in self.ungrouped_page.layers]
        return -(-max(ends, default=1) // ALIGNMENT) * ALIGNMENT

    @property
    def state_pages(self) -> int:
        return -(-4 * self._state_floats // self.page_bytes)

    def allocate(self, num_pages: int) -> None:
        """The pages' contents start as anything at all."""
        self.layers, self._bytes = [], self._bytes.new_empty(0)
        self._bytes = self._bytes.new_empty(num_pages, self.page_bytes)
        places = zip(self.ungrouped_page.layers, self._shapes, strict=True)
        for place, shape in places if num_pages else ():
            own = self._bytes.narrow(1, self._offset(place), place.num_bytes)
            cell_bytes = math.prod(shape) * self._dtype.itemsize
            cells, scales = own[:, :cell_bytes].view(self._dtype), None
            if self._dtype == torch.int8:
                scales = own[:, cell_bytes:].view(torch.float32).view(num_pages, *shape[:-1])
            self.layers.append(LayerCache(cells.view(num_pages, *shape), scales))

    def _offset(self, place: LayerPlace) -> int:
        return 0 if self.is_encoder else place.offset

    def __getitem__(self, page_id: int) -> Tensor:
        return self._bytes[page_id].view(torch.int32)

    def gather(self, page_ids: Sequence[int]) -> Tensor:
        return torch.stack([self[page_id] for page_id in page_ids])
