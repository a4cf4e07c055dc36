"""The KV cache on the device. A page is one run of bytes, so it is copied in one piece."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.backends.gpu.inputs import PAGE_TOKENS

ALIGNMENT = 256


class LayerCache(NamedTuple):
    """Views whose first stride is a whole page's."""

    cells: Tensor  # [page, key or value, head, token, dimension]
    scales: Tensor | None  # For cells of int8: [page, key or value, head, token]


class Pages:
    def __init__(self, dtype: torch.dtype, device: torch.device, *, lasts: bool = True) -> None:
        """Unless it `lasts` beyond a layer, as an encoder's need not, all layers have one place."""
        self.page_bytes, self.lasts, self._end = ALIGNMENT, lasts, 0
        self.layers: list[LayerCache] = []
        self._dtype = dtype
        self._places: list[tuple[int, int, tuple[int, ...]]] = []
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def add_layer(self, num_heads: int, dim: int) -> int:
        shape, first = (2, num_heads, PAGE_TOKENS, dim), self._end if self.lasts else 0
        middle = first + math.prod(shape) * self._dtype.itemsize
        end = middle + math.prod(shape[:-1]) * 4 * (self._dtype == torch.int8)
        self._end = -(-end // ALIGNMENT) * ALIGNMENT
        self.page_bytes = max(self.page_bytes, self._end)
        self._places.append((first, middle, shape))
        return len(self._places) - 1

    def allocate(self, num_pages: int) -> None:
        """Its contents start as anything at all."""
        self.layers, self._bytes = [], self._bytes.new_empty(0)
        self._bytes = self._bytes.new_empty(num_pages, self.page_bytes)
        self._bytes[:1] = 0  # The first page is fingerprinted, gaps and all.
        for first, middle, shape in self._places if num_pages else ():
            cells, scales = self._bytes[:, first:middle].view(self._dtype), None
            if self._dtype == torch.int8:
                words = self._bytes[:, middle : middle + 4 * math.prod(shape[:-1])]
                scales = words.view(torch.float32).view(num_pages, *shape[:-1])
            self.layers.append(LayerCache(cells.view(num_pages, *shape), scales))

    def __getitem__(self, page_id: int) -> Tensor:
        return self._bytes[page_id].view(torch.int32)

    def gather(self, page_ids: Sequence[int]) -> Tensor:
        return torch.stack([self[page_id] for page_id in page_ids])
