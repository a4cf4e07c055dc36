"""Drafters that are models. Each has a cache of its own, and catches up only when it must."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from sapwood.cache.page_table import PageTable
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.core.batch import Chunk, SampledToken
from sapwood.core.executor import Executor
from sapwood.core.weight import Floats
from sapwood.engine.scheduling.sequence import SequenceState
from sapwood.engine.speculation.drafts import Draft, Drafter, Guess

MAX_UNREAD_HIDDEN_STATES = 64


@dataclass
class _Context:
    """A sequence's pages and progress in the draft model's own cache."""

    page_table: PageTable
    num_confirmed: int  # Positions computed from the request's own tokens,
    drafted: list[int] = field(default_factory=list)  # and the tokens computed after those.
    # For a head: the target's hidden states that are unread, by first position, and its own last.
    hidden: list[tuple[int, Floats]] = field(default_factory=list)
    last_hidden: Floats | None = None

    @property
    def hidden_end(self) -> int:
        """The position after the last hidden state that has come from the target."""
        return self.hidden[-1][0] + len(self.hidden[-1][1]) if self.hidden else self.num_confirmed


class ModelDrafter(Drafter):
    """Drafts with a smaller model. It samples with the target's noise, so the two often agree."""

    def __init__(self, executor: Executor, context_length: int) -> None:
        self.executor, self._context_length = executor, context_length
        self.cache = PrefixCache(executor.num_pages, executor.page_tokens, executor.copy_page)
        self._contexts: dict[SequenceState, _Context] = {}

    def backlog(self, draft: Draft) -> int:
        if draft.token_ids:
            return 1
        context, (partition, keys) = self._contexts.get(draft.sequence), self._keys(draft.sequence)
        if context is None:
            return len(keys) - self.cache.match(partition, keys, len(keys) - 1).num_tokens
        return max(1, len(keys) - context.num_confirmed - len(context.drafted))

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        batch, asked, spare = [], [], self.executor.step_tokens
        for draft in drafts:
            if spare and (chunk := self._chunk(draft, spare)):
                spare -= len(chunk.token_ids)
                batch.append(chunk)
                asked += [draft] if chunk.samples else []
        guesses = {}
        specs = [spec for chunk in batch for spec in chunk.samples]
        results = self._run(batch, asked) if batch else []
        for draft, spec, sampled in zip(asked, specs, results, strict=True):
            if sampled.token_id >= 0:
                chance = math.exp(sampled.logprob)
                # A guess's kind joins the drafter's confidence and whether sampling is greedy.
                kind = int(chance * 8) * 2 + (spec.temperature == 0)
                guesses[draft] = Guess(sampled.token_id, kind, 0.3 + 0.6 * chance)
        return [guesses.get(draft) for draft in drafts]

    def forget(self, sequence: SequenceState) -> None:
        if context := self._contexts.pop(sequence, None):
            self.cache.publish(context.page_table, self._keys(sequence)[1], context.num_confirmed)
            self.cache.release(context.page_table)

    def clear(self) -> None:
        self.cache.clear()

    def close(self) -> None:
        self.executor.close()

    def _keys(self, sequence: SequenceState) -> tuple[Hashable, list[int]]:
        """The partition and the tokens under which the drafter's cache keeps a sequence."""
        return sequence.partition, sequence.tokens

    def _context(
        self, sequence: SequenceState, num_tokens: int, most_cached: int
    ) -> _Context | None:
        """A sequence's context, with room for `num_tokens`. None if there is no such room."""
        if context := self._contexts.get(sequence):
            if num_tokens <= self._context_length and self.cache.grow(
                context.page_table, num_tokens
            ):
                return context
            self.forget(sequence)
        elif num_tokens <= min(
            self._context_length, self.cache.num_available * self.cache.page_tokens
        ):
            partition, keys = self._keys(sequence)
            hit = self.cache.match(partition, keys, most_cached)
            if page_table := self.cache.acquire(partition, hit, num_tokens, len(self._contexts)):
                self._contexts[sequence] = _Context(page_table, hit.num_tokens)
        return self._contexts.get(sequence)

    def _chunk(self, draft: Draft, most_tokens: int) -> Chunk | None:
        sequence, num_own = draft.sequence, len(draft.sequence.tokens)
        end = num_own + len(draft.token_ids)
        if not (context := self._context(sequence, end, num_own - 1)):
            return None
        first = min(context.num_confirmed, end - 1)
        wanted, num_kept = sequence.token_ids(first) + draft.token_ids, 0
        for computed, token_id in zip(context.drafted, wanted[:-1], strict=False):
            if computed != token_id:
                break
            num_kept += 1
        start, stop = first + num_kept, min(end, first + num_kept + most_tokens)
        context.num_confirmed = min(stop, num_own)
        context.drafted = wanted[context.num_confirmed - first : stop - first]
        samples = [replace(draft.next_sample_spec(), num_logprobs=0)] if stop == end else []
        return Chunk(wanted[num_kept : stop - first], start, context.page_table.page_ids, samples)

    def _run(self, batch: Sequence[Chunk], asked: Sequence[Draft]) -> list[SampledToken]:
        return self.executor.launch(batch)()


class HeadDrafter(ModelDrafter):
    """Drafts with an EAGLE or MTP head, whose position i reads token i + 1 and hidden state i.

    The target computes no hidden state for a token that it has cached. If the head's cache lacks
    that position too, the hidden state is taken to be zeros.
    """

    reads_hidden_states = True

    def take_hidden_states(self, states: Sequence[tuple[SequenceState, int, Floats]]) -> None:
        batch: list[Chunk] = []
        for sequence, start, rows in states:
            if not (context := self._context(sequence, start + len(rows), start)):
                continue
            first = max(start, context.hidden_end)  # The model may have computed some twice.
            context.hidden += [(first, rows[first - start :])] if first < start + len(rows) else []
            end = context.hidden_end - 1
            while end - context.num_confirmed >= MAX_UNREAD_HIDDEN_STATES:
                chunk = self._read_hidden(sequence, context, end, self.executor.step_tokens)
                if sum(len(x.token_ids) for x in (*batch, chunk)) > self.executor.step_tokens:
                    self.executor.launch(batch)
                    batch = []
                batch.append(chunk)
        if batch:
            self.executor.launch(batch)  # It has no results to wait for.

    def _keys(self, sequence: SequenceState) -> tuple[Hashable, list[int]]:
        return (sequence.partition, sequence.tokens[0]), sequence.tokens[1:]

    def _chunk(self, draft: Draft, most_tokens: int) -> Chunk | None:
        sequence, num_own = draft.sequence, len(draft.sequence.tokens) - 1
        end = num_own + len(draft.token_ids)
        if sequence not in self._contexts or not (context := self._context(sequence, end, 0)):
            return None
        if draft.token_ids and context.last_hidden is not None:
            states = [(end - 1, context.last_hidden)]
            chunk = self._head_chunk(sequence, draft.token_ids[-1:], end - 1, states)
        elif context.num_confirmed < num_own == context.hidden_end:
            chunk = self._read_hidden(sequence, context, num_own, most_tokens)
        else:  # The model has yet to compute some tokens that a grammar forced.
            return None
        if chunk.start + len(chunk.token_ids) == end:
            chunk.samples = [replace(draft.next_sample_spec(), num_logprobs=0)]
        return chunk

    def _run(self, batch: Sequence[Chunk], asked: Sequence[Draft]) -> list[SampledToken]:
        wait = self.executor.launch(batch)
        for draft, row in zip(asked, self.executor.hidden_states()() if asked else (), strict=True):
            self._contexts[draft.sequence].last_hidden = row[None]
        return wait()  # The hidden states came after the samples, so this waits no more.

    def _read_hidden(
        self, sequence: SequenceState, context: _Context, end: int, most: int
    ) -> Chunk:
        start, end = context.num_confirmed, min(end, context.num_confirmed + most)
        states = [(at, rows[: end - at]) for at, rows in context.hidden if at < end]
        context.hidden = [
            (max(at, end), rows[max(0, end - at) :])
            for at, rows in context.hidden
            if at + len(rows) > end
        ]
        context.num_confirmed = end
        return self._head_chunk(sequence, sequence.token_ids(start + 1, end + 1), start, states)

    def _head_chunk(
        self,
        sequence: SequenceState,
        token_ids: list[int],
        start: int,
        hidden: Sequence[tuple[int, Floats]],
    ) -> Chunk:
        return Chunk(
            token_ids,
            start,
            self._contexts[sequence].page_table.page_ids,
            input_embeddings=hidden,
            rope_positions=sequence.prompt.rope_positions(start, start + len(token_ids)),
        )
