"""One step of the engine: plan, launch, and take the results of this step or the one before."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from sapwood.core.batch import Chunk, SampledToken
from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.ops import Executor
from sapwood.core.outputs import Update
from sapwood.core.weight import Floats
from sapwood.engine.adapters.slots import LoraSlots
from sapwood.engine.scheduling.scheduler import Grant, Scheduler
from sapwood.engine.scheduling.sequence import Request
from sapwood.engine.scheduling.token_budget import TokenBudget
from sapwood.engine.speculation.policy import ChunkResult, DraftLengthPolicy

logger = logging.getLogger(__name__)


@dataclass
class PendingStep:
    """A batch that the backend has been given."""

    wait: Callable[[], list[SampledToken]]
    wait_for_states: Callable[[], Floats] | None
    parts: list[tuple[Request, int, Chunk]]  # With the position that each has reached.
    began: float


class EngineCore:
    """Not thread-safe: `Engine` gives it a thread of its own."""

    def __init__(self, executor: Executor, scheduler: Scheduler, token_budget: TokenBudget) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.token_budget = token_budget
        self.draft_policy: DraftLengthPolicy | None = None
        self.slots: LoraSlots | None = None
        self._pending: PendingStep | None = None

    @property
    def has_work(self) -> bool:
        tiers = self.scheduler.tiers
        return self.is_busy or (tiers is not None and tiers.has_work)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._pending)

    def abort(self, request: Request) -> None:
        if not request.is_finished:
            self._send(request, request.update("abort"))

    def step(self) -> bool:
        """False if all its work is waiting for a store or an adapter."""
        running, had_pending = self.scheduler.running, self._pending is not None
        drafts = self.draft_policy and self.draft_policy.may_draft(len(running))
        if drafts or any(request.awaits_token for request in running):
            self._collect()
        for request, problem in self.slots.serve(self.scheduler.waiting) if self.slots else ():
            self._send(request, request.failure(EngineError(problem)))
        has_streams = any(request.is_streaming for request in running)
        grants = self.scheduler.plan(
            self.token_budget.budget(len(running), has_streams=has_streams)
        )
        if drafts and self.draft_policy:
            self.draft_policy.draft(grants)
        self._run(grants)
        return had_pending or bool(grants)

    def close(self, *, flushes: bool) -> None:
        """`flushes` first writes to the tiers all that they lack."""
        try:
            if tiers := self.scheduler.tiers:
                for request in self.scheduler.running:
                    self.scheduler.save(request)
                tiers.close(flushes=flushes)
        finally:
            for part in (self.draft_policy, self.slots, self.executor):
                if part:
                    part.close()

    def _run(self, grants: list[Grant]) -> None:
        try:
            pending = self._launch(grants) if grants else None
        except BackendError:
            raise
        except Exception as error:
            self._isolate(grants, error)
            return
        if self._collect() and pending:
            pending.began = time.perf_counter()  # It had to wait for the one before.
        self._pending = pending
        if not self.executor.runs_ahead:
            self._collect()

    def _launch(self, grants: list[Grant]) -> PendingStep:
        began = time.perf_counter()
        batch = [request.chunk(num_tokens) for request, num_tokens in grants]
        wait = self.executor.launch(batch)
        reads = self.draft_policy and self.draft_policy.drafter.reads_states
        pending, num_samples = (
            PendingStep(wait, self.executor.hidden_states() if reads else None, [], began),
            0,
        )
        for (request, num_tokens), chunk in zip(grants, batch, strict=True):
            num_samples += len(chunk.samples)
            request.advance(num_tokens, num_samples - 1)
            pending.parts.append((request, request.num_computed, chunk))
        return pending

    def _collect(self) -> bool:
        pending, self._pending = self._pending, None
        if pending is None:
            return False
        results, elapsed_s = pending.wait(), time.perf_counter() - pending.began
        self.token_budget.observe(
            sum(len(chunk.token_ids) for *_, chunk in pending.parts), elapsed_s
        )
        updates, chunk_results, num_samples = [], [], 0
        for request, end, chunk in pending.parts:
            own = results[num_samples : (num_samples := num_samples + len(chunk.samples))]
            kept, update = end, None
            if not request.is_finished:  # It may have ended since this step was planned.
                try:
                    kept, update = request.accept(end, own)
                except EngineError as error:
                    update = request.failure(error)
                self.scheduler.confirm(request, kept)
            chunk_results.append(ChunkResult(request, chunk, end, kept))
            updates += [(request, update)] if update else []
        if self.draft_policy:
            states = pending.wait_for_states() if pending.wait_for_states else None
            self.draft_policy.observe(chunk_results, elapsed_s, states)
        # Sent last: a listener wakes a thread, which would take the GIL whenever a guide let go.
        for request, update in updates:
            self._send(request, update)
        return True

    def _isolate(self, grants: list[Grant], error: Exception) -> None:
        """Runs a failed batch again a request at a time, to fail only the one at fault."""
        self._collect()
        self.executor.check()
        for request, num_tokens in grants:
            if request.is_finished:
                continue
            if len(grants) > 1:
                self._run([(request, num_tokens)])
                self._collect()
            else:
                logger.error("a request failed in the backend", exc_info=error)
                self._send(request, request.failure(EngineError(first_line(error))))

    def _send(self, request: Request, update: Update) -> None:
        if update.finish_reason:
            request.is_finished = True
            self.scheduler.remove(request)
            if self.draft_policy:
                self.draft_policy.forget(request)
            if self.slots:
                self.slots.release(request)
        request.listener(update)
