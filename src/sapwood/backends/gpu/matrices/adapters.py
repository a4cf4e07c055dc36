"""LoRA weights on the device. An adapter's slot has a fixed address, as CUDA graphs need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.core.ops.products import AdapterWeights, LoraTarget
from sapwood.core.weight import as_floats

RANK_TILE = 16


class StackedLora(NamedTuple):
    """One layer's part of every slot. A slot's rows past its rank are zeros."""

    a: Tensor  # [slot, rank, input]
    b: Tensor  # [slot, rank, output]
    ranks: Tensor  # [slot], the highest rank among the slot's layers.


class _Place(NamedTuple):
    """Where one layer's A and B lie in a slot."""

    offset: int
    rows: Sequence[int]  # This rank's share of the layer.
    columns: range


class LoraSlotBuffers:
    """One buffer for each adapter slot, with room for every layer that can be adapted."""

    def __init__(self, max_rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self.stacks: dict[LoraTarget, StackedLora] = {}
        self._max_rank = -(-max_rank // RANK_TILE) * RANK_TILE
        self._places: dict[LoraTarget, _Place] = {}
        self._size = 0
        self._slots = torch.empty(0, dtype=dtype, device=device)
        self._ranks = torch.empty(0, dtype=torch.int32, device=device)

    @property
    def slot_bytes(self) -> int:
        return self._size * self._slots.element_size()

    def add_target(self, target: LoraTarget, rows: Sequence[int], columns: range) -> None:
        self._places[target] = _Place(self._size, rows, columns)
        self._size += self._max_rank * (len(rows) + len(columns))

    def allocate(self, num_slots: int) -> None:
        self._slots = self._slots.new_zeros(num_slots, self._size)
        self._ranks = self._ranks.new_zeros(num_slots)
        for target, place in self._places.items():
            self.stacks[target] = StackedLora(*self._views(self._slots, place), self._ranks)

    def prepare(self, weights: AdapterWeights) -> tuple[Tensor, int]:
        """A slot's contents in host memory, and its rank. Other stages' layers are left out."""
        host = torch.zeros(1, self._size, dtype=self._slots.dtype, pin_memory=self._slots.is_cuda)
        own = {target: x for target, x in weights.items() if target in self._places}
        for target, lora in own.items():
            a, b = as_floats(lora.a, lora.dtype) * lora.scale, as_floats(lora.b, lora.dtype)
            _, rows, columns = place = self._places[target]
            parts = a[:, columns.start : columns.stop], b[np.asarray(rows)].T
            for view, part in zip(self._views(host, place), parts, strict=True):
                view[0, : len(a)] = torch.from_numpy(np.array(part))
        return host[0], max((len(lora.a) for lora in own.values()), default=0)

    def set(self, slot: int, prepared: tuple[Tensor, int]) -> None:
        self._slots[slot].copy_(prepared[0], non_blocking=True)
        self._ranks[slot : slot + 1].fill_(prepared[1])

    def _views(self, slots: Tensor, place: _Place) -> tuple[Tensor, Tensor]:
        middle = place.offset + self._max_rank * len(place.columns)
        a = slots[:, place.offset : middle]
        b = slots[:, middle : middle + self._max_rank * len(place.rows)]
        return a.view(len(slots), self._max_rank, -1), b.view(len(slots), self._max_rank, -1)
