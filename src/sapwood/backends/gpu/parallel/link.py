"""Passes each step's rows from one stage of a pipeline to the next."""

import torch
from torch import Tensor, distributed

from sapwood.backends.stages import Stage


class StageLink:
    """One rank's connections to the ranks that have its place in the neighbouring stages."""

    def __init__(
        self, stage: Stage, rank: int, stage_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Every rank makes one at the same time."""
        self._stage, self._source, self._target = stage, rank - stage_size, rank + stage_size
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._sending: tuple[distributed.Work | None, Tensor] | None = None
        self.receive(1)  # NCCL connects two ranks when they first talk, which takes a while.
        self.send(self._like.new_zeros(1, stage.output_width))

    def receive(self, num_tokens: int) -> Tensor | None:
        """A row for each token, in FP32. A GPU waits for them while its host goes on."""
        if not self._stage.input_width:
            return None
        rows = self._like.new_empty(num_tokens, self._stage.input_width)
        distributed.recv(rows, self._source)
        return rows.float()

    def send(self, rows: Tensor | None) -> None:
        """This stage may start its next step before the next stage has taken these."""
        if rows is None or not self._stage.output_width:
            return
        if self._sending and (work := self._sending[0]):
            work.wait()
        # They were computed in the activations' type, so nothing is lost.
        own = rows.to(self._like.dtype, copy=True)
        self._sending = distributed.isend(own, self._target), own
