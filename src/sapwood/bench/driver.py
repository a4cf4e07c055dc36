"""Sends one run's requests on schedule."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from sapwood.bench.arrivals import Load
from sapwood.bench.calls import Call
from sapwood.bench.client import Outcome, send
from sapwood.bench.wire import Address

TICK_S = 0.02


@dataclass
class Driver:
    """Sends a run's requests, and keeps each outcome at once in case the run is interrupted."""

    address: Address
    calls: Sequence[Call]
    timeout_s: float
    on_outcome: Callable[[Outcome], None]
    outcomes: list[Outcome] = field(default_factory=list)
    lags_s: list[float] = field(default_factory=list)  # How late this process was to wake.
    num_sent: int = 0
    _gate: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self, load: Load, seed: int) -> None:
        firsts = [index for index, call in enumerate(self.calls) if not call.follows]
        offsets = load.offsets(self.calls, seed)
        watcher, began = asyncio.create_task(self._watch_lag()), perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                if offsets is None:
                    waiting = iter(firsts)
                    for _ in range(min(int(load.level), len(firsts))):
                        tasks.create_task(self._work(waiting))
                else:
                    for first, offset in zip(firsts, offsets, strict=True):
                        while (wait_s := began + offset - perf_counter()) > 0:
                            await asyncio.sleep(wait_s)
                        tasks.create_task(self._converse(first, began + offset))
        finally:
            watcher.cancel()

    async def _work(self, waiting: Iterator[int]) -> None:
        for first in waiting:
            await self._converse(first, None)

    async def _converse(self, index: int, due: float | None) -> None:
        while True:
            outcome = Outcome(index, await self._depart() if due is None else due)
            self.num_sent += 1
            await send(self.address, self.calls[index], outcome, self.timeout_s)
            self.outcomes.append(outcome)
            self.on_outcome(outcome)
            index, due = index + 1, None if due is None else outcome.ended
            if index == len(self.calls) or not self.calls[index].follows:
                return

    async def _depart(self) -> float:
        """Starts requests one at a time, so that none is timed while others connect."""
        async with self._gate:
            await asyncio.sleep(0)
        return perf_counter()

    async def _watch_lag(self) -> None:
        while True:
            due = perf_counter() + TICK_S
            await asyncio.sleep(TICK_S)
            self.lags_s.append(max(0, perf_counter() - due))
