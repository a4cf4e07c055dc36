"""One step of the engine: plan, launch, and take the results of this step or the one before."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from sapwood.core.batch import Drawn
from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.ops import Executor
from sapwood.core.outputs import Update
from sapwood.engine.pacing import Pacer
from sapwood.engine.request import Request
from sapwood.engine.scheduler import Grant, Scheduler

logger = logging.getLogger(__name__)


@dataclass
class _Flight:
    """A batch that the backend has been given."""

    wait: Callable[[], list[Drawn]]
    parts: list[tuple[Request, int, slice]]  # The position that each has reached, and its draws.
    num_tokens: int
    began: float


class Stepper:
    """Not thread-safe: `Engine` gives it a thread of its own."""

    def __init__(self, executor: Executor, scheduler: Scheduler, pacer: Pacer) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.pacer = pacer
        self._flight: _Flight | None = None

    @property
    def has_work(self) -> bool:
        tiers = self.scheduler.tiers
        return self.is_busy or (tiers is not None and tiers.has_work)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flight)

    def abort(self, request: Request) -> None:
        if not request.is_finished:
            self._send(request, request.update("abort"))

    def step(self) -> bool:
        """False if all its work is waiting for a store."""
        running, had_flight = self.scheduler.running, self._flight is not None
        if any(request.awaits_token for request in running):
            self._land()
        has_streams = any(request.is_streaming for request in running)
        grants = self.scheduler.plan(self.pacer.budget(len(running), has_streams=has_streams))
        self._run(grants)
        return had_flight or bool(grants)

    def close(self, *, flushes: bool) -> None:
        """`flushes` first writes to the tiers all that they lack."""
        try:
            if tiers := self.scheduler.tiers:
                for request in self.scheduler.running:
                    self.scheduler.save(request)
                tiers.close(flushes=flushes)
        finally:
            self.executor.close()

    def _run(self, grants: list[Grant]) -> None:
        try:
            flight = self._launch(grants) if grants else None
        except BackendError:
            raise
        except Exception as error:
            self._isolate(grants, error)
            return
        if self._land() and flight:
            flight.began = time.perf_counter()  # It had to wait for the one before.
        self._flight = flight
        if not self.executor.runs_ahead:
            self._land()

    def _launch(self, grants: list[Grant]) -> _Flight:
        began = time.perf_counter()
        batch = [request.chunk(num_tokens) for request, num_tokens in grants]
        flight = _Flight(self.executor.launch(batch), [], sum(n for _, n in grants), began)
        num_draws = 0
        for (request, num_tokens), chunk in zip(grants, batch, strict=True):
            draws = slice(num_draws, num_draws := num_draws + len(chunk.draws))
            request.advance(num_tokens, num_draws - 1)
            flight.parts.append((request, request.num_computed, draws))
        return flight

    def _land(self) -> bool:
        flight, self._flight = self._flight, None
        if flight is None:
            return False
        results = flight.wait()
        self.pacer.observe(flight.num_tokens, time.perf_counter() - flight.began)
        updates = []
        for request, end, draws in flight.parts:
            if request.is_finished:  # It ended, or was aborted, after this step was planned.
                continue
            try:
                update = request.accept(end, results[draws])
            except EngineError as error:
                update = request.update("error", str(error))
            self.scheduler.confirm(request, end)
            if update:
                updates.append((request, update))
        # Sent last: a listener wakes a thread, which would take the GIL whenever a guide let go.
        for request, update in updates:
            self._send(request, update)
        return True

    def _isolate(self, grants: list[Grant], error: Exception) -> None:
        """Runs a failed batch again a request at a time, to fail only the one at fault."""
        self._land()
        self.executor.check()
        for request, num_tokens in grants:
            if request.is_finished:
                continue
            if len(grants) > 1:
                self._run([(request, num_tokens)])
                self._land()
            else:
                logger.error("a request failed in the backend", exc_info=error)
                self._send(request, request.update("error", first_line(error)))

    def _send(self, request: Request, update: Update) -> None:
        if update.finish_reason:
            request.is_finished = True
            self.scheduler.remove(request)
        request.listener(update)
