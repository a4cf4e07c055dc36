"""A device whose step takes a fixed time and no CPU. As a program, this is an engine's process."""

import itertools
import os
import sys
import time
from contextlib import contextmanager
from unittest.mock import patch

from sapwood.backends.cpu.device import CpuDevice
from sapwood.core.batch import SampledToken
from sapwood.core.state import StateLayout
from sapwood.engine.process import client, worker

STEP_VARIABLE = "SIMULATED_STEP_MS"
WORDS = [SampledToken(token_id, 0.0, 0, []) for token_id in range(1000, 1512)]


class SimulatedExecutor:
    """Takes a batch while the last one runs, as a GPU does, and samples ordinary words."""

    page_tokens, page_bytes, num_pages, step_tokens = 16, 1, 1 << 15, 8192
    state_layout, runs_ahead = StateLayout(), True

    def __init__(self, *model_and_options, num_stages=1, step_ms=None, token_ms=0, link_ms=0):
        """A step takes `step_ms`, or `token_ms` a token if that is more. Its stages share that."""
        self._step_s = (step_ms or float(os.environ[STEP_VARIABLE])) / 1000
        self._token_s, self._link_s = token_ms / 1000, link_ms / 1000
        self._free_at, self._words = [0.0] * num_stages, itertools.cycle(WORDS)
        self.num_done_tokens, self.last_done_at = 0, 0.0

    def forward(self, batch):
        self._num_tokens, arrives_at = sum([len(x.token_ids) for x in batch]), time.monotonic()
        stage_s = max(self._step_s, self._num_tokens * self._token_s) / len(self._free_at)
        for stage, free_at in enumerate(self._free_at):
            self._free_at[stage] = max(free_at, arrives_at) + stage_s
            arrives_at = self._free_at[stage] + self._link_s

    def sample(self, specs):
        done_at, num_tokens = self._free_at[-1], self._num_tokens
        results = list(itertools.islice(self._words, len(specs) + 1))[1:]

        def wait():
            time.sleep(max(0, done_at - time.monotonic()))
            self.num_done_tokens, self.last_done_at = self.num_done_tokens + num_tokens, done_at
            return results

        return wait

    def copy_page(self, source, target):
        pass

    def check(self):
        pass

    def close(self):
        pass


@contextmanager
def simulated_device(step_ms):
    """Engines that start meanwhile get it in place of the CPU, in a thread or in a process."""
    with (
        patch.dict(os.environ, {STEP_VARIABLE: str(step_ms)}),
        patch.object(client, "COMMAND", [sys.executable, "-m", __name__]),
        patch.object(CpuDevice, "open", SimulatedExecutor),
    ):
        yield


if __name__ == "__main__":
    CpuDevice.open = SimulatedExecutor
    worker.main()
