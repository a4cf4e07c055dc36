"""Spends each step's token budget on the requests' backlogs, running requests first."""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.tiers import MAX_FETCHES, Tiers
from sapwood.core.batch import MAX_SCORED_TOKENS, Chunk
from sapwood.engine.scheduling import admission, checkpoints
from sapwood.engine.scheduling.sequence import SequenceState, Status

Grant = tuple[SequenceState, int]  # A request, and how many tokens of its backlog to compute.
# With the position that the chunk reaches before its draft, or None if the chunk is void.
LaunchedChunk = tuple[SequenceState, int | None, Chunk]

MIN_SHARE_TOKENS = 128  # Cutting a prompt finer only makes each stage read its weights more often.

_by_rank = attrgetter("rank")


class Scheduler:
    """Keeps the waiting and the running sequences, and plans each step."""

    def __init__(
        self, cache: PrefixCache, max_running: int, tiers: Tiers | None = None, num_stages: int = 1
    ) -> None:
        """A pipeline works on a step in each of its `num_stages`."""
        self.cache, self.num_stages = cache, num_stages
        self.tiers = tiers
        self.running: list[SequenceState] = []  # Both are sorted by rank.
        self.waiting: list[SequenceState] = []
        self.num_preemptions = 0
        self.max_running = max_running
        self._arrivals = itertools.count()

    @property
    def num_seats(self) -> int:
        """How many streams a step takes, so that the steps in a pipeline are of one size."""
        return -(-len(self.running) // self.num_stages)

    @property
    def _keeps_checkpoints(self) -> bool:
        return self.cache.checkpoint_tokens > 0 and self.cache.enabled

    def add(self, sequence: SequenceState) -> None:
        assert sequence.status is Status.NEW
        sequence.rank = (sequence.spec.priority, next(self._arrivals))
        self._move(sequence, Status.WAITING)

    def finish(self, sequence: SequenceState) -> None:
        """Ends a sequence, whatever its status."""
        self._move(sequence, Status.FINISHED)

    def preempt(self, sequence: SequenceState) -> None:
        """A victim's computed tokens stay cached for as long as their pages are not needed."""
        self._move(sequence, Status.WAITING)
        sequence.num_overtaken = admission.MAX_OVERTAKEN
        self.num_preemptions += 1

    def plan(self, budget: int, in_pipeline: Iterable[SequenceState] = ()) -> list[Grant]:
        """`in_pipeline` has a sequence for each chunk whose tokens the first stage cannot know."""
        if self.tiers:
            self.tiers.advance()
        num_preemptions = self.num_preemptions
        held = self._held_back(in_pipeline)
        ready = self._reserve_pages(held)
        # Every running request gets one token, so that a long prompt cannot starve the streams.
        step = _Step(self._even_share(budget) - len(ready), self.cache.max_chunk_tokens)
        for grant in ready:
            if grant[1] == 1:
                step.grants.append(grant)
            else:
                step.spare += 1
                step.grant(grant[0])
        if self.num_preemptions == num_preemptions:
            self._admit(step, held)
        for sequence in self.waiting[:MAX_FETCHES] if self.tiers else ():
            if sequence.has_adapter:
                admission.look_up(sequence, self.cache)
                admission.is_being_fetched(sequence, self.cache, self.tiers)
        if self._keeps_checkpoints and self.waiting:
            self._add_forks(step.grants)
        return step.grants

    def batch(self, grants: list[Grant]) -> list[Chunk]:
        """Grants as the backend takes them. Until `advance`, they may be run again or forgotten."""
        batch = [sequence.chunk(num_tokens) for sequence, num_tokens in grants]
        if self.cache.follows_steps:
            for (sequence, num_tokens), chunk in zip(grants, batch, strict=True):
                assert sequence.page_table is not None
                self.cache.prepare(sequence.page_table, chunk, sequence.settled(num_tokens))
        return batch

    def advance(self, launched: list[LaunchedChunk]) -> None:
        """A void chunk is not counted as computed, which leaves its sequence as if it never ran."""
        last_sample = -1
        for sequence, end, chunk in launched:
            last_sample += len(chunk.samples)
            if end is not None:
                sequence.advance(end, last_sample)
                if self.cache.follows_steps and sequence.page_table:
                    self.cache.advance(sequence.page_table)

    def confirm(self, sequence: SequenceState, end: int) -> None:
        """Only tokens whose step has come back enter the cache.

        Output enters as each page fills, and the rest once the sequence stops running.
        """
        if sequence.page_table is None:  # It was preempted while that step ran.
            return
        start, sequence.num_confirmed = sequence.num_confirmed, end
        cache, num_prompt = self.cache, sequence.num_prompt
        if start < num_prompt or end - end % cache.page_tokens > start or cache.follows_steps:
            cache.publish(sequence.page_table, sequence.tokens, end)
        if start < num_prompt:
            if sequence.prompt_logprobs:
                depth = sequence.sampling.params.prompt_logprobs or 0
                self.cache.annotate(sequence.page_table, sequence.prompt_logprobs, start, depth)
            if end >= num_prompt:
                self.save(sequence)

    def save(self, sequence: SequenceState) -> None:
        if self.tiers and sequence.page_table:
            self.tiers.save(sequence.page_table)

    def audit(self) -> None:
        assert all(x.status is Status.RUNNING and x.page_table for x in self.running)
        assert all(x.status is Status.WAITING and not x.page_table for x in self.waiting)
        self.cache.audit(x.page_table for x in self._with_passages() if x.page_table)

    def _move(self, sequence: SequenceState, status: Status) -> None:
        """The one place where a sequence changes its status, its queue, or gives up its pages."""
        queues = {Status.WAITING: self.waiting, Status.RUNNING: self.running}
        if (queue := queues.get(sequence.status)) is not None:
            removed = queue.pop(bisect_left(queue, sequence.rank, key=_by_rank))
            assert removed is sequence
        if sequence.status is Status.RUNNING:
            self._release(sequence.passage)
            self._release(sequence)
        sequence.status = status
        if (queue := queues.get(status)) is not None:
            insort(queue, sequence, key=_by_rank)

    def _release(self, sequence: SequenceState | None) -> None:
        if sequence and sequence.page_table:
            if not self.cache.follows_steps:
                self.cache.publish(sequence.page_table, sequence.tokens, sequence.num_confirmed)
            self.cache.release(sequence.page_table)
            self.save(sequence)  # After the release, which adds the last checkpoint.
            sequence.page_table = None

    def _with_passages(self) -> list[SequenceState]:
        return self.running + [x.passage for x in self.running if x.passage]

    def _join_passages(self, sequence: SequenceState, *, preempts: bool) -> SequenceState:
        """Joins those that are ready. Returns the next to compute, or else the sequence itself."""
        cache = self.cache
        while sequence.page_table and (passage := sequence.next_passage()):
            if passage.page_table is None:
                admission.look_up(passage, cache)
                others = [x for x in self._with_passages() if x.is_prefilling]
                if admission.is_being_computed(passage, others, cache):
                    break
                if admission.is_being_fetched(passage, cache, self.tiers):
                    break
                if table := cache.acquire(passage.partition, passage.hit, passage.num_prompt, 0):
                    passage.admit(table)
                elif preempts:
                    self.preempt(self.running[-1])
                else:
                    break
            elif passage.backlog:
                return passage
            else:
                sequence.join()
                self._release(passage)
        return sequence

    def _even_share(self, budget: int) -> int:
        """A step's part of all unfinished tokens. A pipeline goes at its largest step's pace."""
        if self.num_stages == 1:
            return budget
        total = sum(len(x.tokens) - (x.tokens[-1] < 0) - x.num_confirmed for x in self.running)
        admissible = self.waiting[: self.max_running - len(self.running)]
        total += sum(len(x.tokens) - x.hit.num_tokens for x in admissible)
        # One share is left over, to fill a step for which no new prompt has come.
        return min(budget, max(total // (self.num_stages + 1), self.num_seats + MIN_SHARE_TOKENS))

    def _held_back(self, in_pipeline: Iterable[SequenceState]) -> set[SequenceState]:
        """Those that must wait for a chunk to come back. Only a prompt can go on without it."""
        # Windows and recurrent states have pages for two chunks of a sequence.
        most = 2 if self.cache.follows_steps else self.num_stages
        return {
            sequence
            for sequence, num_chunks in Counter(in_pipeline).items()
            if sequence.is_streaming or num_chunks >= most or sequence.page_table is None
        }

    def _reserve_pages(self, held: set[SequenceState]) -> list[Grant]:
        """Makes room for the backlogs that this step takes, and returns those with tokens."""
        ready, grow, num_seats = [], self.cache.grow, self.num_seats
        for sequence in self.running:  # Preemption takes from its end, and so skips none.
            start, backlog = sequence.num_computed, sequence.backlog
            if sequence in held or (backlog == 1 and (num_seats := num_seats - 1) < 0):
                continue
            while sequence.page_table and not grow(sequence.page_table, start + backlog, start):
                self.preempt(self.running[-1])
            if not backlog:
                sequence = self._join_passages(sequence, preempts=True)
                backlog = sequence.backlog
            if backlog and sequence.page_table:
                ready.append((sequence, backlog))
        return ready

    def _admit(self, step: "_Step", held: set[SequenceState]) -> None:
        def is_full() -> bool:
            return step.spare <= 0 or len(self.running) >= self.max_running

        if not self.waiting or is_full():
            return
        cache = self.cache
        prefilling = [sequence for sequence in self._with_passages() if sequence.is_prefilling]
        for sequence in admission.in_order(self.waiting, cache):
            if is_full() or sequence in held:  # It was preempted, and its chunk has yet to return.
                return
            admission.look_up(sequence, cache)  # Again: an admission can evict.
            if admission.is_being_computed(sequence, prefilling, cache):
                continue
            if admission.is_being_fetched(sequence, cache, self.tiers):
                continue
            # A page to spare for each running request, or this one would soon be preempted.
            spare = len(self.running)
            spare += spare and sequence.num_borrowed // cache.page_tokens
            page_table = cache.acquire(
                sequence.partition, sequence.hit, len(sequence.tokens), spare
            )
            if page_table is None:
                return
            for earlier in self.waiting[: bisect_left(self.waiting, sequence.rank, key=_by_rank)]:
                earlier.num_overtaken += 1
            if self._keeps_checkpoints:
                page_table.checkpoints = checkpoints.plan_checkpoints(sequence, cache)
            sequence.admit(page_table)
            self._move(sequence, Status.RUNNING)
            sequence = self._join_passages(sequence, preempts=False)
            prefilling.append(sequence)
            if sequence.backlog or not sequence.passage:
                step.grant(sequence)

    def _add_forks(self, grants: list[Grant]) -> None:
        waiting = [x for x in self.waiting[: admission.MAX_CONSIDERED] if x.has_adapter]
        for sequence, num_tokens in grants:
            if sequence.is_prefilling:
                end = sequence.num_computed + num_tokens
                checkpoints.add_forks(sequence, end, waiting, self.cache.page_tokens)


class _Step:
    """The grants of the step being planned, and what is left of its budget."""

    def __init__(self, spare: int, max_chunk_tokens: int) -> None:
        self.grants: list[Grant] = []
        self.spare, self._max_chunk_tokens = spare, max_chunk_tokens
        self._spare_outputs = MAX_SCORED_TOKENS

    def grant(self, sequence: SequenceState) -> None:
        num_unscored = max(0, sequence.first_output - sequence.num_computed)
        most_scored = num_unscored + self._spare_outputs + 1
        num_tokens = max(1, min(sequence.backlog, self.spare, most_scored, self._max_chunk_tokens))
        if sequence.prompt.image_spans:
            start = sequence.num_computed
            may_pass = min(self.spare, self._spare_outputs) >= 0
            num_tokens = (
                sequence.prompt.chunk_end(start, start + num_tokens, may_pass=may_pass) - start
            )
        self.spare -= num_tokens
        self._spare_outputs -= max(0, num_tokens - num_unscored - 1)
        self.grants += [(sequence, num_tokens)] if num_tokens else []
