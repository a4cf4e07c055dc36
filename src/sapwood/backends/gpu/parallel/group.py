"""The ranks that share each layer, and the two things that they do together."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class RankGroup:
    """A tensor-parallel process group, as one rank sees it."""

    rank: int = 0
    size: int = 1
    in_order: bool = False  # An all-reduce adds in an order that depends on the batch's size.
    process_group: Any = field(default=None, repr=False)  # PyTorch's, unless it is of all ranks.

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        if self.in_order:
            return reduce(torch.add, self._gather(x).unbind())
        distributed.all_reduce(x, group=self.process_group)
        return x

    def all_gather_columns(self, x: Tensor, width: int) -> Tensor:
        """Gathers `width` columns, of which each rank but the last has an equal share."""
        padded = torch.nn.functional.pad(x, (0, -(-width // self.size) - x.shape[1]))
        return self._gather(padded).transpose(0, 1).flatten(1)[:, :width]

    def _gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size * len(x), x.shape[1])
        # PyTorch 2.13 has renamed it, and warns of the old name.
        gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        gather(gathered, x.contiguous(), self.process_group)
        return gathered.view(self.size, *x.shape)
