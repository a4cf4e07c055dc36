"""The scheduler's state for one request, from its first token to its last."""

import time
from array import array
from collections.abc import Hashable, Sequence
from contextlib import suppress
from enum import Enum, auto

from sapwood.cache.fetch import Fetch
from sapwood.cache.page_table import Hit, PageTable
from sapwood.core.batch import UNUSED_SAMPLE, Chunk, SampledToken, SampleSpec, placeholder
from sapwood.core.errors import DeadEndError, EngineError
from sapwood.core.outputs import Admission
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import EngineOutput
from sapwood.text.grammar_matcher import MAX_DRAFTED_MASK_S, GrammarMatcher

_UNUSED_SAMPLES = (UNUSED_SAMPLE,)


class Status(Enum):
    """NEW -> WAITING <-> RUNNING, and any of these -> FINISHED. Only the scheduler changes it."""

    NEW = auto()
    WAITING = auto()  # In `Scheduler.waiting`, with no pages.
    RUNNING = auto()  # In `Scheduler.running`, with a page table.
    FINISHED = auto()


class SequenceState:
    """A request's tokens, how far the model has got through them, and its pages.

    tokens:  | prompt ................ | sent output | forced output | placeholder |
             | confirmed ...... | in flight ... | backlog ......................... |
             | computed ....................... |

    A draft follows the backlog in its chunk, and joins the tokens as far as the model agrees.
    """

    # For `joining.py`, where a request runs a sequence for each of its passages in turn.
    is_passage = False
    passage: "SequenceState | None" = None
    num_borrowed = 0

    def __init__(self, spec: RequestSpec, matcher: GrammarMatcher | None = None) -> None:
        self.spec, self.prompt, self.sampling = spec, spec.prompt, spec.sampling
        self.matcher = matcher
        self.status = Status.NEW
        self.tokens = self.prompt.keys()
        self.partition: Hashable = spec.cache_salt  # An adapter's content joins it once loaded.
        self.slot = -1  # The slot of its adapter, once it holds one.
        self.rank = (0, 0)  # (priority, arrival): the least goes first.
        self.num_overtaken = 0
        self.hit = Hit()  # While it waits.
        self.fetch: Fetch | None = None
        self.admission: Admission | None = None
        self.page_table: PageTable | None = None
        self.num_computed = self.num_confirmed = 0
        # Each drafted token, and a copy of the matcher that has taken it.
        self.draft: Sequence[tuple[int, GrammarMatcher | None]] = ()
        self.prompt_logprobs: list[SampledToken] | None = [] if spec.scores_prompt else None

        self.num_prompt = self._num_sent = len(self.tokens)  # The prompt counts as sent.
        self._max_length = self.num_prompt + spec.max_tokens
        self._has_logprobs = self.sampling.params.logprobs is not None
        self._wants_scores = self._has_logprobs or spec.scores_prompt
        self._unsent: list[SampledToken] = []
        self._complete_at: int | None = None  # The number of tokens that ends the grammar.
        # For penalties: the token ids again, which a backend can copy in one piece.
        self._history = array("i", self.prompt.token_ids if self.sampling.is_penalized else ())
        self._sample_spec = self.sampling.new_spec(self.num_prompt)  # Used again for each token.
        self._num_checked = 0  # How many of the draft's tokens the step in flight can accept.
        if matcher:
            self._append_forced(matcher, matcher.first_forced)

    @property
    def is_finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def backlog(self) -> int:
        """Tokens that can be computed now."""
        if self.tokens[-1] < 0 and len(self.tokens) >= self._max_length:
            return 0
        if self.matcher and self.matcher.needs_mask:
            return 0
        return len(self.tokens) - self.num_computed

    @property
    def has_adapter(self) -> bool:
        """Whether its adapter, if any, is loaded. Until then, its cache partition is unknown."""
        return self.spec.adapter is None or self.slot >= 0

    @property
    def is_prefilling(self) -> bool:
        return self.num_confirmed < self.num_prompt

    @property
    def is_streaming(self) -> bool:
        return self._num_sent > self.num_prompt or self.tokens[-1] < 0

    @property
    def draft_room(self) -> int:
        """How long a draft may be now."""
        is_ready = self.is_streaming and self.tokens[-1] >= 0 and self._complete_at is None
        return self._max_length - len(self.tokens) - 1 if is_ready else 0

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. A cache hit must end before it."""
        if self._wants_scores and self.is_scoring:
            return len(self.prompt_logprobs or ())
        if self._has_logprobs:
            return self._num_sent + len(self._unsent) - 1
        return len(self.tokens) - 1

    def admit(self, page_table: PageTable) -> None:
        self.num_computed = self.num_confirmed = self.hit.num_tokens
        if self.admission is None:
            num_restored = dict(self.fetch.num_restored) if self.fetch else {}
            num_cached = min(self.hit.num_tokens, self.num_prompt)  # Not the forced tokens.
            self.admission = Admission(time.monotonic(), num_cached, num_restored)
        page_table.retention = self.spec.retention
        self.page_table, self.hit, self.fetch = page_table, Hit(), None

    def next_passage(self) -> "SequenceState | None":
        """The passage that must be computed, and joined to this sequence, before it can go on."""
        return None

    def join(self) -> None:
        """Takes in the keys and values of `passage`, which has been computed."""

    def token_ids(self, start: int, end: int | None = None) -> list[int]:
        """Token ids as the model takes them. In `tokens`, an image's digest replaces its ids."""
        return self.prompt.token_ids[start:end] + self.tokens[max(start, self.num_prompt) : end]

    def chunk(self, num_tokens: int) -> Chunk:
        """Its samples only count the rows of logits, until `sample_specs` has replaced them."""
        assert self.page_table is not None
        start, end = self.num_computed, self.num_computed + num_tokens
        is_output, first = start >= self.num_prompt, self.first_output
        token_ids = self.tokens[start:end] if is_output else self.token_ids(start, end)
        num_samples = end - first if first > start else num_tokens
        if self.draft:
            token_ids += [token_id for token_id, _ in self.draft]
            num_samples += len(self.draft)
        samples = _UNUSED_SAMPLES * num_samples
        chunk = Chunk(token_ids, start, self.page_table.page_ids, samples, self.slot)
        if self.prompt.image_spans:
            image_spans = self.prompt.within(start, end)
            chunk.input_embeddings = [(x.start, x.rows) for x in image_spans]
            chunk.spans = [(x.start, x.end) for x in image_spans if x.is_bidirectional]
            chunk.rope_positions = self.prompt.rope_positions(start, start + len(token_ids))
            for x in image_spans:
                if x.token_id is not None:
                    token_ids[x.start - start : x.end - start] = [x.token_id] * len(x.rows)
        return chunk

    def settled(self, num_tokens: int) -> int:
        """The earliest start of the chunk after this one. A grammar may refuse a free sample."""
        end = self.num_computed + num_tokens
        return end - (self.matcher is not None and end == len(self.tokens))

    def sample_specs(self, start: int, end: int, count: int) -> list[SampleSpec] | None:
        """For the last `count` rows of a chunk, once every token before its `end` is known.

        None if the chunk is void, as one that was launched on a placeholder may turn out to be:
        the token ended the sequence or was refused, or its mask must wait for a later step.
        Empty if it counts, but no row's result is needed.
        """
        if self.page_table is None or self.num_computed != start:
            return None
        specs = self._scoring_specs(end, count) if self._wants_scores else []
        if end == len(self.tokens):
            if self.matcher and self.matcher.needs_mask:
                return None
            specs.append(self.sample_spec((), self.matcher))
        return specs + self._draft_specs() if self.draft else specs

    def sample_spec(self, drafted: Sequence[int], matcher: GrammarMatcher | None) -> SampleSpec:
        """For the token that would follow these, which `matcher` has already taken."""
        sampling, tokens, spec = self.sampling, self.tokens, self._sample_spec
        allowed = matcher.allowed if matcher else b""
        if drafted:
            spec = sampling.new_spec(self.num_prompt)
            tokens += drafted  # For a moment: a copy would cost as much as the sequence is long.
        sampling.update_spec(spec, tokens, self.num_prompt, self.spec.noise_seed, allowed)
        if drafted:
            del tokens[-len(drafted) :]
        if sampling.is_penalized:
            self._history.fromlist(tokens[len(self._history) :])
            history = self._history + array("i", drafted) if drafted else self._history
            sampling.penalize(spec, history)
            spec.undrafted = self._history if drafted and spec.history is history else ()
        return spec

    def advance(self, end: int, last_sample_index: int) -> None:
        """Counts a chunk as computed once it is launched, so that the next can be planned."""
        self.num_computed = end
        if end == len(self.tokens):
            self.tokens.append(placeholder(last_sample_index))

    def accept(self, end: int, results: Sequence[SampledToken]) -> tuple[int, EngineOutput | None]:
        """Takes the results of the chunk that ended at `end`, less its draft.

        Returns that end, moved past the drafted tokens that were right.
        """
        draft = self.draft
        if draft:
            self.draft, results, checked = (), results[: -len(draft)], results[-len(draft) :]
        if self._wants_scores or (results and results[0].token_id < 0):
            self._keep_scores(end, results)
        if self.tokens[end] >= 0:
            return end, None
        output = EngineOutput(self.spec.request_id, [])
        if self._num_sent == self.num_prompt:
            output.prompt_logprobs, output.admission = self.prompt_logprobs, self.admission
        self._take(end, results[-1].token_id, output)
        if draft:
            for (token_id, _), sampled in zip(draft, checked[: self._num_checked], strict=False):
                if output.finish_reason or self.tokens[end:] != [token_id] or sampled.token_id < 0:
                    break
                self.num_computed = end = end + 1
                self.tokens.append(placeholder(0))
                self._keep_scores(end, [sampled])
                self._take(end, sampled.token_id, output)
        return end, output if output.token_ids or output.finish_reason else None

    def last_output(self, finish_reason: str) -> EngineOutput:
        return EngineOutput(self.spec.request_id, [], [], None, self.admission, finish_reason)

    def _scoring_specs(self, end: int, count: int) -> list[SampleSpec]:
        first = end + 1 - count + len(self.draft)
        known = enumerate(self.token_ids(first, end + 1), first)
        return [self.sampling.score(x, is_prompt=i < self.num_prompt) for i, x in known]

    def _draft_specs(self) -> list[SampleSpec]:
        """A mask that fails, or that follows a slow one, ends the draft."""
        drafted, specs = [token_id for token_id, _ in self.draft], list[SampleSpec]()
        with suppress(EngineError):
            for length, (_, matcher) in enumerate(self.draft, 1):
                specs.append(self.sample_spec(drafted[:length], matcher))
                if matcher and matcher.last_mask_s > MAX_DRAFTED_MASK_S:
                    break
        self._num_checked = len(specs)
        return specs + [UNUSED_SAMPLE] * (len(drafted) - len(specs))

    def _keep_scores(self, end: int, results: Sequence[SampledToken]) -> None:
        if any(sampled.token_id < 0 for sampled in results):
            if self.matcher or self.sampling.rules_out_tokens:
                fields = "grammar, allowed_token_ids, bad_words and min_tokens"
                raise DeadEndError(f"no token can follow: the request's {fields} rule out all")
            raise EngineError("no token can follow: the logits are not finite")
        for position, sampled in enumerate(results, end + 1 - len(results)):
            if position < self.num_prompt and self.prompt_logprobs is not None:
                self.prompt_logprobs[position - 1 : position] = [sampled]  # Perhaps known by now.
            elif self._has_logprobs:
                self._unsent.append(sampled)

    def _take(self, position: int, token_id: int, output: EngineOutput) -> None:
        """Puts a sampled token in place of the placeholder."""
        if self.matcher and self.matcher.refuses(token_id):
            del self.tokens[position:], self._unsent[-1:]
            self.num_computed = position - 1  # The same position is sampled again.
            return
        if self._max_length == self.num_prompt:
            output.finish_reason = "length"
            return
        self.tokens[position] = token_id
        if self.matcher:
            num_forced = self._follow(self.matcher, token_id)
            # Forced tokens go out at once, unless they must wait a step for their logprobs.
            position += 0 if self._has_logprobs else num_forced
        while self._num_sent <= position and not output.finish_reason:
            output.token_ids.append(token_id := self.tokens[self._num_sent])
            self._num_sent = num_sent = self._num_sent + 1
            if self._has_logprobs:
                output.logprobs.append(self._unsent.pop(0))
            if token_id in self.sampling.end_ids or num_sent == self._complete_at:
                output.finish_reason = "stop"
            elif num_sent == self._max_length:
                output.finish_reason = "length"

    def _follow(self, matcher: GrammarMatcher, token_id: int) -> int:
        """Appends the tokens that the grammar forces after this one, and returns how many."""
        if self._complete_at is not None or token_id in self.sampling.end_ids:
            return 0
        num_forced = self._append_forced(matcher, forced := matcher.follow([token_id]))
        if matcher.is_complete and not forced:
            self._complete_at = len(self.tokens)
        return num_forced

    def _append_forced(self, matcher: GrammarMatcher, forced: list[int]) -> int:
        if matcher.is_complete and forced:
            self._complete_at = len(self.tokens) + len(forced)
        elif matcher.has_retired:
            self.matcher = None
        forced = forced[: max(0, self._max_length - len(self.tokens))]
        self.tokens += forced
        return len(forced)
