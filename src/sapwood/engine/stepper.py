"""One step of the engine: plan, launch, and take the results of this step or the one before."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from sapwood.core.batch import Chunk, Drawn
from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.ops import Executor
from sapwood.core.outputs import Update
from sapwood.core.weight import Floats
from sapwood.engine.adapters.slots import Slots
from sapwood.engine.pacing import Pacer
from sapwood.engine.request import Request
from sapwood.engine.scheduler import Grant, Scheduler
from sapwood.engine.speculation.governor import Governor, Landed

logger = logging.getLogger(__name__)


@dataclass
class _Flight:
    """A batch that the backend has been given."""

    wait: Callable[[], list[Drawn]]
    wait_for_states: Callable[[], Floats] | None
    parts: list[tuple[Request, int, Chunk]]  # With the position that each has reached.
    began: float


class Stepper:
    """Not thread-safe: `Engine` gives it a thread of its own."""

    def __init__(self, executor: Executor, scheduler: Scheduler, pacer: Pacer) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.pacer = pacer
        self.governor: Governor | None = None
        self.slots: Slots | None = None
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
        """False if all its work is waiting for a store or an adapter."""
        running, had_flight = self.scheduler.running, self._flight is not None
        drafts = self.governor and self.governor.may_draft(len(running))
        if drafts or any(request.awaits_token for request in running):
            self._land()
        for request, problem in self.slots.serve(self.scheduler.waiting) if self.slots else ():
            self._send(request, request.failure(EngineError(problem)))
        has_streams = any(request.is_streaming for request in running)
        grants = self.scheduler.plan(self.pacer.budget(len(running), has_streams=has_streams))
        if drafts and self.governor:
            self.governor.draft(grants)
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
            for part in (self.governor, self.slots, self.executor):
                if part:
                    part.close()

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
        wait = self.executor.launch(batch)
        reads = self.governor and self.governor.drafter.reads_states
        flight, num_draws = _Flight(wait, self.executor.exposed() if reads else None, [], began), 0
        for (request, num_tokens), chunk in zip(grants, batch, strict=True):
            num_draws += len(chunk.draws)
            request.advance(num_tokens, num_draws - 1)
            flight.parts.append((request, request.num_computed, chunk))
        return flight

    def _land(self) -> bool:
        flight, self._flight = self._flight, None
        if flight is None:
            return False
        results, elapsed_s = flight.wait(), time.perf_counter() - flight.began
        self.pacer.observe(sum(len(chunk.token_ids) for *_, chunk in flight.parts), elapsed_s)
        updates, landed, num_draws = [], [], 0
        for request, end, chunk in flight.parts:
            own = results[num_draws : (num_draws := num_draws + len(chunk.draws))]
            kept, update = end, None
            if not request.is_finished:  # It may have ended since this step was planned.
                try:
                    kept, update = request.accept(end, own)
                except EngineError as error:
                    update = request.failure(error)
                self.scheduler.confirm(request, kept)
            landed.append(Landed(request, chunk, end, kept))
            updates += [(request, update)] if update else []
        if self.governor:
            states = flight.wait_for_states() if flight.wait_for_states else None
            self.governor.observe(landed, elapsed_s, states)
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
                self._send(request, request.failure(EngineError(first_line(error))))

    def _send(self, request: Request, update: Update) -> None:
        if update.finish_reason:
            request.is_finished = True
            self.scheduler.remove(request)
            if self.governor:
                self.governor.forget(request)
            if self.slots:
                self.slots.release(request)
        request.listener(update)
