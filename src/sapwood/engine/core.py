"""One step of the engine: plan, launch, and take the results of this step or the one before.

With a device that runs ahead, the host's work lies wholly beside a forward pass:

    device  | forward 1 | sample 1 | forward 2 ................................ | sample 2 |
    host      plan 2, launch it    | collect 1, masks, launch sample 2, plan 3, launch it

A pipeline has a step in each stage. Launching one more collects the oldest, in the same way.
"""

import logging
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from sapwood.cache.page_table import CachedTokens
from sapwood.core.batch import Chunk, SampledToken, SampleSpec
from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.executor import Executor, JoiningExecutor, OverlappingExecutor
from sapwood.core.weight import Floats
from sapwood.engine.adapters.slots import LoraSlots
from sapwood.engine.inputs.spec import RequestId, RequestSpec
from sapwood.engine.messages import (
    AbortRequests,
    AddRequests,
    ClearCache,
    CountCached,
    EngineOutput,
    EngineStats,
)
from sapwood.engine.scheduling.joining import JoinedSequence, sum_cached
from sapwood.engine.scheduling.scheduler import Grant, LaunchedChunk, Scheduler
from sapwood.engine.scheduling.sequence import SequenceState, Status
from sapwood.engine.scheduling.token_budget import TokenBudget
from sapwood.engine.speculation.policy import ChunkResult, DraftLengthPolicy
from sapwood.text.grammar_matcher import GrammarMatcher

logger = logging.getLogger(__name__)

GROUP_MASKS_S = 0.1  # The time in each step for the grammar masks of requests that came together.

Message = AddRequests | AbortRequests | CountCached | ClearCache
T = TypeVar("T")


@dataclass
class PendingStep:
    """A batch that the backend has been given."""

    wait: Callable[[], list[SampledToken]]
    wait_for_hidden: Callable[[], Floats] | None
    parts: list[LaunchedChunk]
    began: float


class EngineCore:
    """Handles messages and runs steps, in the one thread that `Engine` gives it."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        token_budget: TokenBudget,
        draft_policy: DraftLengthPolicy | None = None,
        slots: LoraSlots | None = None,
    ) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.token_budget = token_budget
        self.draft_policy = draft_policy
        self.slots = slots
        self.sequences: dict[RequestId, SequenceState] = {}  # Those that have not finished.
        self._pending: deque[PendingStep] = deque()  # Oldest first.
        # When each of the last steps came back. A step begins once the first of these has.
        self._collected_at = deque([0.0], maxlen=scheduler.num_stages)
        self._masks_s: dict[int, float] = defaultdict(float)  # Spent in this step, by group.
        self._outputs: list[EngineOutput] = []

    @property
    def has_work(self) -> bool:
        tiers = self.scheduler.tiers
        return self.is_busy or (tiers is not None and tiers.has_work)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._pending)

    def handle(self, message: Message) -> CachedTokens | bool | None:
        """Between steps. Returns the answer, to a message that asks for one."""
        match message:
            case AddRequests(requests):
                for spec, matcher in requests:
                    self.add(spec, matcher)
            case AbortRequests(request_ids):
                for request_id in request_ids:
                    if sequence := self.sequences.get(request_id):
                        self.abort(sequence)
            case CountCached(spec, partition):
                match = self.scheduler.cache.match
                hits = (match(partition, x, len(x)) for x in spec.prompt.cached_as())
                counts = [
                    CachedTokens(x.num_tokens, max(x.num_tokens, x.num_matched)) for x in hits
                ]
                return sum_cached(spec.prompt, counts)
            case ClearCache():
                return self._clear_cache()
        return None

    def add(self, spec: RequestSpec, matcher: GrammarMatcher | None = None) -> SequenceState:
        sequence = self.sequences[spec.request_id] = (
            JoinedSequence(spec, matcher, cast(JoiningExecutor, self.executor))
            if spec.prompt.passage_bounds
            else SequenceState(spec, matcher)
        )
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence: SequenceState) -> None:
        if not sequence.is_finished:
            self._finish(sequence, sequence.last_output("abort"))

    def step(self) -> bool:
        """False if all its work is waiting for a store or an adapter."""
        running, policy = self.scheduler.running, self.draft_policy
        had_pending = bool(self._pending)
        drafts = policy and policy.may_draft(self.scheduler.num_seats)
        # A pipeline's first stage cannot fill in a placeholder, so it plans none.
        in_pipeline = self._pending if self.scheduler.num_stages > 1 else ()
        if not in_pipeline and (drafts or (policy and any(x.draft for x in running))):
            self._collect()  # A draft grows from the last token, and decides where the next starts.
        for sequence, problem in self.slots.serve(self.scheduler.waiting) if self.slots else ():
            self._fail(sequence, EngineError(problem))
        self._masks_s.clear()
        self._compute_masks()
        has_streams = any(sequence.is_streaming for sequence in running)
        budget = self.token_budget.budget(len(running), has_streams=has_streams)
        grants = self.scheduler.plan(budget, (x[0] for step in in_pipeline for x in step.parts))
        if drafts and policy:
            policy.draft(grants)
        self._run(grants)
        return had_pending or bool(grants)

    def take_outputs(self) -> list[EngineOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        """For any thread."""
        scheduler, cache, policy = self.scheduler, self.scheduler.cache, self.draft_policy
        return EngineStats(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.num_preemptions,
            cache.usage,
            cache.num_pages,
            cache.page_tokens,
            self.executor.step_tokens,
            policy.stats() if policy else None,
            self.slots.stats(scheduler.running, scheduler.waiting) if self.slots else None,
        )

    def partition(self, spec: RequestSpec) -> Hashable:
        """The cache partition that a request would have. For any thread: it may read a file."""
        return self.slots.partition(spec) if self.slots else spec.cache_salt

    def count_in_tiers(self, spec: RequestSpec, partition: Hashable) -> dict[str, CachedTokens]:
        """For any thread but the engine's: it waits for the stores."""
        tiers = self.scheduler.tiers
        counts = [tiers.count(partition, x) if tiers else {} for x in spec.prompt.cached_as()]
        return {tier: sum_cached(spec.prompt, [x[tier] for x in counts]) for tier in counts[0]}

    def close(self, *, flushes: bool) -> None:
        """`flushes` first writes to the tiers all that they lack."""
        try:
            if tiers := self.scheduler.tiers:
                for sequence in self.scheduler.running:
                    self.scheduler.save(sequence)
                tiers.close(flushes=flushes)
        finally:
            for part in (self.draft_policy, self.slots, self.executor):
                if part:
                    part.close()

    def _run(self, grants: list[Grant]) -> None:
        began = time.perf_counter()
        batch = self._attempt(grants, partial(self._forward, grants)) if grants else None
        is_full = len(self._pending) + 1 >= self.scheduler.num_stages
        if self._pending and (is_full or not batch):
            self._collect_oldest()
            self._compute_masks()
        if batch and (step := self._attempt(grants, partial(self._sample, grants, batch, began))):
            self._pending.append(step)
        if not self.executor.runs_ahead:
            self._collect()

    def _forward(self, grants: list[Grant]) -> list[Chunk]:
        batch = self.scheduler.batch(grants)
        if self.executor.runs_ahead:
            cast(OverlappingExecutor, self.executor).forward(batch)
        return batch

    def _sample(self, grants: list[Grant], batch: list[Chunk], began: float) -> PendingStep:
        parts: list[LaunchedChunk] = []
        specs: list[SampleSpec] = []
        for (sequence, num_tokens), chunk in zip(grants, batch, strict=True):
            end = chunk.start + num_tokens
            own = sequence.sample_specs(chunk.start, end, len(chunk.samples))
            chunk.samples = own or chunk.samples
            specs += chunk.samples
            parts.append((sequence, None if own is None else end, chunk))
        if self.executor.runs_ahead:
            wait = cast(OverlappingExecutor, self.executor).sample(specs)
        else:
            wait = self.executor.launch(batch)
        reads = self.draft_policy and self.draft_policy.drafter.reads_hidden_states
        pending = PendingStep(wait, self.executor.hidden_states() if reads else None, parts, began)
        self.scheduler.advance(parts)
        return pending

    def _collect(self) -> None:
        while self._pending:
            self._collect_oldest()

    def _collect_oldest(self) -> None:
        pending = self._pending.popleft()
        # The hidden states leave the device last, so the samples need no wait of their own.
        states = pending.wait_for_hidden() if pending.wait_for_hidden else None
        results, began = pending.wait(), max(pending.began, self._collected_at[0])
        self._collected_at.append(time.perf_counter())
        elapsed_s = self._collected_at[-1] - began
        self.token_budget.observe(sum([len(x[2].token_ids) for x in pending.parts]), elapsed_s)
        endings, chunk_results, num_samples, finished = [], [], 0, Status.FINISHED
        for sequence, end, chunk in pending.parts:
            own = results[num_samples : (num_samples := num_samples + len(chunk.samples))]
            kept, output = chunk.start if end is None else end, None
            if end is None:
                end = chunk.start + len(chunk.token_ids)
            elif sequence.status is not finished:  # It may have ended since this step was planned.
                try:
                    kept, output = sequence.accept(end, own)
                except EngineError as error:
                    output = _failure(sequence, error)
                self.scheduler.confirm(sequence, kept)
            if self.draft_policy:
                chunk_results.append(ChunkResult(sequence, chunk, end, kept))
            if output and output.finish_reason:
                endings.append((sequence, output))
            elif output:
                self._outputs.append(output)
        if self.draft_policy:
            self.draft_policy.observe(chunk_results, elapsed_s, states)
        # Last, since the policy must observe a sequence before it is told to forget it.
        for sequence, output in endings:
            self._finish(sequence, output)

    def _attempt(self, grants: list[Grant], launch: Callable[[], T]) -> T | None:
        """If a batch fails, it runs again a request at a time, to fail only the one at fault."""
        try:
            return launch()
        except BackendError:
            raise
        except Exception as error:
            # Its frames hold the failed pass's tensors, whose memory the next attempt may need.
            traceback.clear_frames(error.__traceback__)
            self._isolate(grants, error)
            return None

    def _isolate(self, grants: list[Grant], error: Exception) -> None:
        self._collect()
        self.executor.check()
        self._compute_masks()
        for sequence, num_tokens in grants:
            if sequence.is_finished or not sequence.backlog:
                continue
            if len(grants) > 1:
                self._run([(sequence, min(num_tokens, sequence.backlog))])
                self._collect()
            elif isinstance(error, EngineError):
                self._fail(sequence, error)
            else:
                logger.error("a request failed in the backend", exc_info=error)
                self._fail(sequence, EngineError(first_line(error)))

    def _compute_masks(self) -> None:
        """A sequence whose group has used its share of this step waits for a later one."""
        for sequence in [x for x in self.scheduler.running if x.matcher and x.matcher.needs_mask]:
            group, matcher = sequence.spec.request_id.group, sequence.matcher
            if matcher and self._masks_s[group] < GROUP_MASKS_S:
                began = time.thread_time()
                try:
                    matcher.compute_mask()
                except EngineError as error:
                    self._fail(sequence, error)
                self._masks_s[group] += time.thread_time() - began

    def _clear_cache(self) -> bool:
        if is_idle := not self.is_busy:
            self.scheduler.cache.clear()
            if tiers := self.scheduler.tiers:
                tiers.clear_memory()
            if self.draft_policy:
                self.draft_policy.clear()
        return is_idle

    def _fail(self, sequence: SequenceState, error: EngineError) -> None:
        self._finish(sequence, _failure(sequence, error))

    def _finish(self, sequence: SequenceState, output: EngineOutput) -> None:
        sequence = self.sequences.pop(sequence.spec.request_id)  # A passage ends its request.
        self.scheduler.finish(sequence)
        if self.draft_policy:
            self.draft_policy.forget(sequence)
        if self.slots:
            self.slots.release(sequence)
        self._outputs.append(output)


def _failure(sequence: SequenceState, error: EngineError) -> EngineOutput:
    output = sequence.last_output("error")
    output.error = error.with_traceback(None)
    return output
