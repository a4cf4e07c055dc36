"""Lengthens each request's draft for as long as a token should gain more than it costs.

Costs are counted in tokens: those that the step's time would otherwise have produced.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.core.batch import MAX_SCORED_TOKENS, Chunk
from sapwood.core.weight import Floats
from sapwood.engine.messages import SpeculationStats
from sapwood.engine.scheduling.scheduler import Grant
from sapwood.engine.scheduling.sequence import SequenceState
from sapwood.engine.speculation.acceptance import AcceptanceStats
from sapwood.engine.speculation.cost import StepCost
from sapwood.engine.speculation.drafts import Draft, Drafter

MAX_PRICE = 0.85  # Above this price even a sure guess gains too little to look for.
MARGIN = 1.15  # Raises prices: guesses are chosen for looking good, so they disappoint on average.
EXPLORATION = 0.01  # The share of time for guesses that are not expected to pay, in case they do.
HORIZON = 48  # A drafter's catching up is spread over at most this many of a request's tokens.
LOOKUP_CHANCE = 0.6  # A lookup that is less sure of its first token leaves the draft to a head.


class ChunkResult(NamedTuple):
    """How far one sequence got in a step."""

    sequence: SequenceState
    chunk: Chunk
    end: int  # The chunk's end, less its draft.
    kept: int  # That end, moved past the drafted tokens that were right. Its start, if it is void.


@dataclass
class DraftSource:
    """A drafter, what it has been measured to cost, and how often it has been right."""

    drafter: Drafter
    max_length: int
    cost: StepCost = field(default_factory=StepCost)
    common: AcceptanceStats = field(default_factory=AcceptanceStats)
    records: dict[SequenceState, AcceptanceStats] = field(default_factory=dict)

    def asking_s(self, drafts: list[Draft]) -> tuple[float, float]:
        """The drafter's time for one guess each: once it has caught up, and as things stand."""
        return self.cost(len(drafts)), self.cost(sum(map(self.drafter.backlog, drafts)))


@dataclass
class _Step:
    """The coming step, with the drafts so far."""

    num_tokens: int
    most_tokens: int
    gain: float  # The tokens that it is expected to yield.
    spent_s: float = 0.0  # On drafting.


class DraftLengthPolicy:
    """Decides, in each step, which sequences draft and how many tokens."""

    def __init__(
        self,
        drafter: Drafter,
        cache: PrefixCache,
        max_length: int,
        step_tokens: int,
        lookup: DraftSource | None = None,
    ) -> None:
        """A `lookup` is asked first, and drafts for the sequences of which it is fairly sure."""
        self.drafter, self.model_cost = drafter, StepCost()
        self.num_drafts = self.num_drafted = self.num_accepted = 0
        self.sources = [*filter(None, [lookup]), DraftSource(drafter, max_length)]
        self._cache, self._step_tokens = cache, step_tokens
        self._allowance_s = 0.0

    def may_draft(self, num_running: int) -> bool:
        step = _Step(num_running, self._step_tokens, num_running)
        return num_running > 0 and self._price(step) < MAX_PRICE

    def draft(self, grants: Sequence[Grant]) -> None:
        """Sets the requests' drafts."""
        sequences = [x for x, count in grants if count == x.backlog and x.draft_room > 0]
        num_tokens = sum(count for _, count in grants)
        num_scored = sum(max(0, x.num_computed + n - x.first_output - 1) for x, n in grants)
        most = min(self._step_tokens, num_tokens + MAX_SCORED_TOKENS - num_scored)
        step = _Step(num_tokens, most, num_tokens)
        for source in self.sources:
            for sequence in sequences:
                record = source.records.get(sequence) or AcceptanceStats(source.common)
                source.records.setdefault(sequence, record).settle(sequence.tokens)
            drafts = [Draft(x) for x in sequences if not x.draft]
            least = 0 if source is self.sources[-1] else LOOKUP_CHANCE
            while drafts := self._worth_asking(drafts, source, step):
                drafts, least = self._lengthen(drafts, source, step, least), 0

    def observe(
        self, chunk_results: Sequence[ChunkResult], elapsed_s: float, states: Floats | None
    ) -> None:
        num_tokens, own_rows = 0, []
        for sequence, chunk, end, kept in chunk_results:
            if num_drafted := chunk.start + len(chunk.token_ids) - end:
                self.num_drafts += 1
                self.num_drafted += num_drafted
                self.num_accepted += kept - end
            will_sample = not (sequence.is_finished or sequence.is_passage)
            if states is not None and kept > chunk.start and will_sample:
                rows = states[num_tokens : num_tokens + kept - chunk.start]
                own_rows.append((sequence, chunk.start, rows.copy()))
            num_tokens += len(chunk.token_ids)
        self.model_cost.observe(num_tokens, elapsed_s)
        self._allowance_s = min(1.0, self._allowance_s + EXPLORATION * elapsed_s)
        self.drafter.take_hidden_states(own_rows)

    def forget(self, sequence: SequenceState) -> None:
        for source in self.sources:
            if record := source.records.pop(sequence, None):
                record.settle(sequence.tokens)
            source.drafter.forget(sequence)

    def clear(self) -> None:
        """Forgets all that the drafters keep of finished requests."""
        for source in self.sources:
            source.drafter.clear()

    def stats(self) -> SpeculationStats:
        return SpeculationStats(self.num_drafts, self.num_drafted, self.num_accepted)

    def close(self) -> None:
        for source in self.sources:
            source.drafter.close()

    def _lengthen(
        self, drafts: list[Draft], source: DraftSource, step: _Step, least_chance: float
    ) -> list[Draft]:
        """Adds a guess to each draft in which it pays. Returns those that may grow further."""
        began, backlog = time.perf_counter(), sum(map(source.drafter.backlog, drafts))
        guesses = source.drafter.guess(drafts)
        source.cost.observe(backlog, time.perf_counter() - began)
        step.spent_s += source.cost(len(drafts))
        for draft, guess in zip(drafts, guesses, strict=True):
            position = len(draft.sequence.tokens) + len(draft.token_ids)
            draft.chance *= source.records[draft.sequence].note(position, guess)
        growing = []
        for draft, guess in sorted(zip(drafts, guesses, strict=True), key=lambda x: -x[0].chance):
            pays = draft.chance > self._price(step) and draft.chance >= least_chance
            fits = step.num_tokens < step.most_tokens
            if guess and pays and fits and self._make_room(draft) and draft.push(guess.token_id):
                step.num_tokens, step.gain = step.num_tokens + 1, step.gain + draft.chance
                if len(draft.token_ids) < min(source.max_length, draft.sequence.draft_room):
                    growing.append(draft)
        return growing

    def _price(self, step: _Step) -> float:
        """The cost of checking one more token."""
        step_s = self.model_cost(step.num_tokens)
        extra_s = MARGIN * (self.model_cost(step.num_tokens + 1) - step_s)
        return step_s and extra_s * step.gain / (step_s + step.spent_s)

    def _worth_asking(self, drafts: list[Draft], source: DraftSource, step: _Step) -> list[Draft]:
        """The drafts whose next guess should pay for the drafter's time, or be explored."""
        if not drafts or (price := self._price(step)) >= MAX_PRICE:
            return []
        gains = {x: source.records[x.sequence].expected_gain(x.chance, price) for x in drafts}
        if hopeful := [draft for draft in drafts if gains[draft]]:
            asking_s, whole_s = source.asking_s(hopeful)
            horizon = min(HORIZON, max(x.sequence.draft_room for x in hopeful))
            cost_s = asking_s + (whole_s - asking_s) / horizon
            step_s = self.model_cost(step.num_tokens) + step.spent_s
            if sum(gains.values()) * step_s >= cost_s * step.gain:
                return hopeful
        drafts = [draft for draft in drafts if draft.chance > price]
        if not drafts or (whole_s := source.asking_s(drafts)[1]) > self._allowance_s:
            return []
        self._allowance_s -= whole_s
        return drafts

    def _make_room(self, draft: Draft) -> bool:
        """A draft never causes a preemption."""
        sequence, length = draft.sequence, len(draft.token_ids) + 1
        return sequence.page_table is not None and self._cache.grow_for_draft(
            sequence.page_table, len(sequence.tokens) + length, sequence.num_computed, length
        )
