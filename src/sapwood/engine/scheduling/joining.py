"""A request whose passages are each computed after the preamble alone, and then joined.

    tokens: | preamble | passage 0 | passage 1 | passage 2 | question | output |
            | as in any request .. | copied from the cache |

1. The preamble and the first passage are computed, cached and shared as usual.
2. Each other passage is a prompt of its own after the preamble, which is found or computed in the
   same way. Its keys and values are copied to their place.
3. A trial pass of the question sums the attention that each copied token gets.
4. The tokens that got most are computed again, now seeing all before them, and then the question.

Every step has the same bits in any batch, so the result depends on the request alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood.cache.page_table import CachedTokens, PageTable
from sapwood.core.batch import Chunk, SampledToken, SampleSpec
from sapwood.core.executor import JoiningExecutor
from sapwood.engine.inputs.prompt import Prompt
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import EngineOutput
from sapwood.engine.scheduling.sequence import SequenceState
from sapwood.text.grammar_matcher import GrammarMatcher

MAX_WEIGHING_TOKENS = 64  # Only the prompt's last tokens have a say in what is computed again.
UNCACHED_KEY = 1 << 100  # Larger than any token id.


def sum_cached(prompt: Prompt, counts: Sequence[CachedTokens]) -> CachedTokens:
    """From a count for each of `prompt.cached_as()`. A passage is usable wherever it stands."""
    usable, matched = counts[0]
    for start, own in zip(prompt.passage_bounds[1:], counts[1:], strict=False):
        more = max(0, own.usable - prompt.passage_bounds[0])
        usable, matched = usable + more, matched + more * (matched == start)
    return CachedTokens(usable, matched)


class PassageSequence(SequenceState):
    """The preamble and one passage. It runs in the place of the request that needs it."""

    is_passage = True

    @property
    def backlog(self) -> int:
        """Its last token is a spare, so that it samples nothing and may be cached whole."""
        return self.num_prompt - 1 - self.num_computed if self.page_table else 0


class JoinedSequence(SequenceState):
    """Only its preamble and its first passage enter the cache. Preemption starts it over."""

    def __init__(
        self, spec: RequestSpec, matcher: GrammarMatcher | None, executor: JoiningExecutor
    ) -> None:
        super().__init__(spec, matcher)
        self._executor, self._bounds = executor, spec.prompt.passage_bounds
        # No hit passes this key, and no request waits for this one to compute what follows.
        self.tokens[self._bounds[1]] = UNCACHED_KEY + hash(spec.request_id)
        self.num_borrowed = spec.prompt.num_borrowed
        self._num_joined = self._num_counted = 1
        self._key_weights = np.zeros(self.num_prompt, np.int64)
        self._trial: Chunk | None = None  # The one in flight.
        self._recomputed: list[int] | None = None  # Known once the trial is over.

    @property
    def backlog(self) -> int:
        if self._recomputed is not None:
            return super().backlog
        if self._num_joined < len(self._bounds) - 1:
            return self._bounds[1] - self.num_computed
        first_weighing = self.num_prompt - MAX_WEIGHING_TOKENS
        end = first_weighing if self.num_computed < first_weighing else self.num_prompt
        return end - self.num_computed

    @property
    def draft_room(self) -> int:
        return super().draft_room if self.num_computed >= self.num_prompt else 0

    def admit(self, page_table: PageTable) -> None:
        super().admit(page_table)
        page_table.max_published = self._bounds[1]
        self._num_joined, self._recomputed, self.passage = 1, None, None
        self._key_weights[:] = 0

    def next_passage(self) -> SequenceState | None:
        if self.passage is None and self.num_computed == self._bounds[1]:
            if self._num_joined == len(self._bounds) - 1:
                return None
            end, ids = self._bounds[self._num_joined + 1], self.prompt.alone(self._num_joined)
            hints = tuple(x for x in self.spec.retention if x.num_tokens >= end)
            self.passage = PassageSequence(
                replace(self.spec, prompt=Prompt([*ids, 0]), retention=hints)
            )
            self.passage.partition, self.passage.slot = self.partition, self.slot
        return self.passage

    def join(self) -> None:
        passage, first, self.passage = self.passage, self._bounds[0], None
        assert passage and passage.page_table and passage.admission
        assert self.page_table and self.admission
        start, end = self._bounds[self._num_joined : self._num_joined + 2]
        source, target = passage.page_table.page_ids, self.page_table.page_ids
        self._executor.move_kv(source, first, target, start, end - start)
        self._num_joined += 1
        if self._num_joined > self._num_counted:
            self._num_counted, own, found = self._num_joined, self.admission, passage.admission
            self.admission = own._replace(
                num_cached_tokens=own.num_cached_tokens + max(0, found.num_cached_tokens - first),
                num_restored=dict(Counter(own.num_restored) + Counter(found.num_restored)),
            )
        if end == self._bounds[-1]:
            self.num_computed = end

    def chunk(self, num_tokens: int) -> Chunk:
        """In the backlog, the tokens to compute again stand just before the question."""
        chunk, start, question = super().chunk(num_tokens), self.num_computed, self._bounds[-1]
        if self._recomputed is None:
            chunk.samples, self._trial = (), chunk
            if start >= max(question, self.num_prompt - MAX_WEIGHING_TOKENS):
                chunk.key_weights = np.zeros(start + num_tokens, np.int64)
        elif start < question:
            chosen = self._recomputed[start - question :][:num_tokens]
            chunk.positions = [*chosen, *range(question, start + num_tokens)]
            own = [self.prompt.token_ids[x] for x in chosen]
            chunk.token_ids = [*own, *chunk.token_ids[len(own) :]]
        return chunk

    def sample_specs(self, start: int, end: int, count: int) -> list[SampleSpec] | None:
        return [] if self._recomputed is None else super().sample_specs(start, end, count)

    def advance(self, end: int, last_sample_index: int) -> None:
        if self._recomputed is None:
            self.num_computed = end
        else:
            super().advance(end, last_sample_index)

    def accept(self, end: int, results: Sequence[SampledToken]) -> tuple[int, EngineOutput | None]:
        if self._recomputed is not None:
            return super().accept(end, results)
        if self._trial and self._trial.key_weights is not None:
            self._key_weights[:end] += self._trial.key_weights
        if end == self.num_prompt:
            first, question = self._bounds[1], self._bounds[-1]
            ranked = first + np.argsort(-self._key_weights[first:question], kind="stable")
            self._recomputed = sorted(ranked[: self.prompt.num_recomputed].tolist())
            self.num_computed = question - len(self._recomputed)
        return end, None
