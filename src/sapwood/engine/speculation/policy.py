"""Lengthens each request's draft for as long as a token should gain more than it costs.

Costs are counted in tokens: those that the step's time would otherwise have produced.
"""

import time
from collections.abc import Sequence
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


class ChunkResult(NamedTuple):
    """How far one sequence got in a step."""

    sequence: SequenceState
    chunk: Chunk
    end: int  # The chunk's end, less its draft.
    kept: int  # That end, moved past the drafted tokens that were right.


class DraftLengthPolicy:
    """Decides, in each step, which sequences draft and how many tokens."""

    def __init__(
        self, drafter: Drafter, cache: PrefixCache, max_length: int, step_tokens: int
    ) -> None:
        self.drafter = drafter
        self.num_drafts = self.num_drafted = self.num_accepted = 0
        self.model_cost, self.drafter_cost = StepCost(), StepCost()
        self._cache, self._max_length, self._step_tokens = cache, max_length, step_tokens
        self._common = AcceptanceStats()
        self._records: dict[SequenceState, AcceptanceStats] = {}
        self._allowance_s = 0.0

    def may_draft(self, num_running: int) -> bool:
        return num_running > 0 and self._price(num_running, num_running, 0) < MAX_PRICE

    def draft(self, grants: Sequence[Grant]) -> None:
        """Sets the requests' drafts."""
        drafts = [Draft(x) for x, count in grants if count == x.backlog and x.draft_room > 0]
        for draft in drafts:
            record = self._records.get(draft.sequence) or AcceptanceStats(self._common)
            self._records.setdefault(draft.sequence, record).settle(draft.sequence.tokens)
        num_tokens = sum(count for _, count in grants)
        num_scored = sum(max(0, x.num_computed + n - x.first_output - 1) for x, n in grants)
        most = min(self._step_tokens, num_tokens + MAX_SCORED_TOKENS - num_scored)
        gain, spent_s = float(num_tokens), 0.0
        while drafts := self._worth_asking(drafts, num_tokens, gain, spent_s):
            began, backlog = time.perf_counter(), sum(map(self.drafter.backlog, drafts))
            guesses = self.drafter.guess(drafts)
            self.drafter_cost.observe(backlog, time.perf_counter() - began)
            spent_s += self.drafter_cost(len(drafts))
            for draft, guess in zip(drafts, guesses, strict=True):
                position = len(draft.sequence.tokens) + len(draft.token_ids)
                draft.chance *= self._records[draft.sequence].note(position, guess)
            ranked, drafts = (
                sorted(zip(drafts, guesses, strict=True), key=lambda x: -x[0].chance),
                [],
            )
            for draft, guess in ranked:
                pays = draft.chance > self._price(num_tokens, gain, spent_s) and num_tokens < most
                if guess and pays and self._make_room(draft) and draft.push(guess.token_id):
                    num_tokens, gain = num_tokens + 1, gain + draft.chance
                    if len(draft.token_ids) < min(self._max_length, draft.sequence.draft_room):
                        drafts.append(draft)

    def observe(
        self, chunk_results: Sequence[ChunkResult], elapsed_s: float, states: Floats | None
    ) -> None:
        num_tokens, own_rows = 0, []
        for sequence, chunk, end, kept in chunk_results:
            if num_drafted := chunk.start + len(chunk.token_ids) - end:
                self.num_drafts += 1
                self.num_drafted += num_drafted
                self.num_accepted += kept - end
            if states is not None and not sequence.is_finished:
                rows = states[num_tokens : num_tokens + kept - chunk.start]
                own_rows.append((sequence, chunk.start, rows.copy()))
            num_tokens += len(chunk.token_ids)
        self.model_cost.observe(num_tokens, elapsed_s)
        self._allowance_s = min(1.0, self._allowance_s + EXPLORATION * elapsed_s)
        self.drafter.take_hidden_states(own_rows)

    def forget(self, sequence: SequenceState) -> None:
        if record := self._records.pop(sequence, None):
            record.settle(sequence.tokens)
        self.drafter.forget(sequence)

    def stats(self) -> SpeculationStats:
        return SpeculationStats(self.num_drafts, self.num_drafted, self.num_accepted)

    def close(self) -> None:
        self.drafter.close()

    def _price(self, num_tokens: int, gain: float, spent_s: float) -> float:
        """The cost of checking one more token, in a step expected to yield `gain` tokens."""
        step_s = self.model_cost(num_tokens)
        extra_s = MARGIN * (self.model_cost(num_tokens + 1) - step_s)
        return step_s and extra_s * gain / (step_s + spent_s)

    def _worth_asking(
        self, drafts: list[Draft], num_tokens: int, gain: float, spent_s: float
    ) -> list[Draft]:
        """The drafts whose next guess should pay for the drafter's time, or be explored."""
        if not drafts or (price := self._price(num_tokens, gain, spent_s)) >= MAX_PRICE:
            return []
        gains = {x: self._records[x.sequence].expected_gain(x.chance, price) for x in drafts}
        if hopeful := [draft for draft in drafts if gains[draft]]:
            asking_s, whole_s = self._asking_s(hopeful)
            horizon = min(HORIZON, max(x.sequence.draft_room for x in hopeful))
            cost_s = asking_s + (whole_s - asking_s) / horizon
            if sum(gains.values()) * (self.model_cost(num_tokens) + spent_s) >= cost_s * gain:
                return hopeful
        drafts = [draft for draft in drafts if draft.chance > price]
        if not drafts or (whole_s := self._asking_s(drafts)[1]) > self._allowance_s:
            return []
        self._allowance_s -= whole_s
        return drafts

    def _asking_s(self, drafts: list[Draft]) -> tuple[float, float]:
        """The drafter's time for one guess each: once it has caught up, and as things stand."""
        backlog = sum(map(self.drafter.backlog, drafts))
        return self.drafter_cost(len(drafts)), self.drafter_cost(backlog)

    def _make_room(self, draft: Draft) -> bool:
        """A draft never causes a preemption."""
        sequence, length = draft.sequence, len(draft.token_ids) + 1
        return sequence.page_table is not None and self._cache.grow_for_draft(
            sequence.page_table, len(sequence.tokens) + length, sequence.num_computed, length
        )
