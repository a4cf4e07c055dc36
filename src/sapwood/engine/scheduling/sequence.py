"""One choice of one prompt, from its first token to its last."""

import time
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sapwood.cache.fetch import Fetch
from sapwood.cache.prefix_cache import Hit, PageTable
from sapwood.core.batch import Chunk, SampledToken, SampleSpec, placeholder
from sapwood.core.errors import DeadEndError, EngineError
from sapwood.core.outputs import Update
from sapwood.engine.adapters.registry import Adapter
from sapwood.engine.inputs.prompt import Prompt
from sapwood.engine.inputs.sampling import Sampling
from sapwood.text.grammar_matcher import GrammarMatcher
from sapwood.text.stream import TextStream

Listener = Callable[[Update], None]


@dataclass(eq=False)
class Request:
    """
    tokens:  | prompt ................ | sent output | forced output | placeholder |
             | confirmed ...... | in flight ... | backlog ......................... |
             | computed ....................... |

    A draft follows the backlog in its chunk, and joins the tokens only as far as the draws agree.
    """

    prompt: Prompt
    sampling: Sampling
    text: TextStream
    max_tokens: int
    noise_seed: int
    priority: int = 0
    cache_salt: str | None = None
    prompt_logprobs: list[SampledToken] | None = None  # A list, if they are wanted.
    matcher: GrammarMatcher | None = None
    adapter: Adapter | None = None

    # Set on submission.
    index: int = 0
    listener: Listener = lambda update: None

    # The scheduler's.
    tokens: list[int] = field(init=False)
    partition: Hashable = field(init=False)  # Of the cache: the salt, and an adapter's content.
    slot: int = -1  # Its adapter's, once it holds one.
    draft: Sequence[tuple[int, SampleSpec]] = ()  # Each token, and the draw that would follow it.
    rank: tuple[int, int] = (0, 0)  # (priority, arrival): the least goes first.
    hit: Hit = field(default_factory=Hit)  # While it waits.
    fetch: Fetch | None = None
    num_overtaken: int = 0
    page_table: PageTable | None = None
    num_computed: int = 0
    num_confirmed: int = 0
    num_cached_tokens: int | None = None  # At its first admission.
    num_restored: Mapping[str, int] = field(default_factory=dict)  # Of those, by tier.
    admitted_at: float | None = None
    is_finished: bool = False

    def __post_init__(self) -> None:
        self.tokens, self.partition = self.prompt.keys(), self.cache_salt
        self._num_prompt = self._num_sent = len(self.tokens)  # The prompt counts as sent.
        self._has_logprobs = self.sampling.params.logprobs is not None
        self._unsent: list[SampledToken] = []
        self._complete_at: int | None = None  # The number of tokens that ends the grammar.
        self._history = array("i")  # `tokens` again, which a backend can copy in one piece.
        self._follow([])

    @property
    def backlog(self) -> int:
        """Tokens that can be computed now."""
        if self.tokens[-1] < 0 and len(self.tokens) - self._num_prompt >= self.max_tokens:
            return 0
        return len(self.tokens) - self.num_computed

    @property
    def has_adapter(self) -> bool:
        """Or needs none. Until then, its partition is not known."""
        return self.adapter is None or self.slot >= 0

    @property
    def is_prefilling(self) -> bool:
        return self.num_confirmed < self._num_prompt

    @property
    def is_streaming(self) -> bool:
        return self._num_sent > self._num_prompt or self.tokens[-1] < 0

    @property
    def awaits_token(self) -> bool:
        """Whether its next draw depends on one that is still in flight."""
        needs_it = self.matcher or self.draft or self.sampling.needs_last_token
        return self.tokens[-1] < 0 and bool(needs_it)

    @property
    def draft_room(self) -> int:
        """How long a draft may be now."""
        is_ready = self.is_streaming and self.tokens[-1] >= 0 and self._complete_at is None
        return self._num_prompt + self.max_tokens - len(self.tokens) - 1 if is_ready else 0

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self._num_prompt - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. A cache hit must end before it."""
        if self.is_scoring:
            return len(self.prompt_logprobs or ())
        if self._has_logprobs:
            return self._num_sent + len(self._unsent) - 1
        return len(self.tokens) - 1

    def admit(self, page_table: PageTable) -> None:
        self.num_computed = self.num_confirmed = self.hit.num_tokens
        if self.num_cached_tokens is None:
            self.num_cached_tokens, self.admitted_at = self.hit.num_tokens, time.monotonic()
            self.num_restored = dict(self.fetch.num_restored) if self.fetch else {}
        self.page_table, self.hit, self.fetch = page_table, Hit(), None

    def token_ids(self, start: int, end: int | None = None) -> list[int]:
        """As the model takes them."""
        return self.prompt.token_ids[start:end] + self.tokens[max(start, self._num_prompt) : end]

    def chunk(self, num_tokens: int) -> Chunk:
        assert self.page_table is not None
        start, end = self.num_computed, self.num_computed + num_tokens
        first = max(start, self.first_output) + 1
        samples = [
            self.sampling.score(token_id, is_prompt=i < self._num_prompt)
            for i, token_id in enumerate(self.token_ids(first, end + 1), first)
        ]
        token_ids = self.token_ids(start, end)
        if end == len(self.tokens):
            samples += [
                self.sample_spec((), self.matcher),
                *(sample_spec for _, sample_spec in self.draft),
            ]
            token_ids += [token_id for token_id, _ in self.draft]
        chunk = Chunk(token_ids, start, self.page_table.page_ids, samples, self.slot)
        if self.prompt.image_spans:
            image_spans = self.prompt.within(start, end)
            chunk.input_embeddings = [(x.start, x.rows) for x in image_spans]
            chunk.spans = [(x.start, x.end) for x in image_spans if x.is_span]
        return chunk

    def sample_spec(self, drafted: Sequence[int], matcher: GrammarMatcher | None) -> SampleSpec:
        """For the token that would follow these, which `guide` has already taken."""
        tokens = [*self.tokens, *drafted] if drafted else self.tokens
        allowed = matcher.allowed if matcher else b""
        sample_spec = self.sampling.sample_spec(tokens, self._num_prompt, self.noise_seed, allowed)
        if self.sampling.is_penalized:
            del self._history[-1:]  # It may have been a placeholder.
            self._history.extend(self.token_ids(len(self._history)))
            sample_spec.history = self._history + array("i", drafted) if drafted else self._history
        return sample_spec

    def advance(self, num_tokens: int, last_sample_index: int) -> None:
        """Counts a chunk as computed once it is launched, so that the next can be planned."""
        self.num_computed += num_tokens
        if self.num_computed == len(self.tokens):
            self.tokens.append(placeholder(last_sample_index))

    def accept(self, end: int, results: Sequence[SampledToken]) -> tuple[int, Update | None]:
        """Takes the results of the chunk that ended at `end`, less its draft.

        Returns that end, moved past the drafted tokens that were right.
        """
        draft, self.draft = self.draft, ()
        num_own = len(results) - len(draft)
        self._keep_scores(end, results[:num_own])
        if self.tokens[end] >= 0:
            return end, None
        update = self.update()
        if self._num_sent == self._num_prompt:
            update.prompt_logprobs = self.prompt_logprobs
        self._take(end, results[num_own - 1].token_id, update)
        for (token_id, _), sampled in zip(draft, results[num_own:], strict=True):
            if update.finish_reason or self.tokens[end:] != [token_id] or sampled.token_id < 0:
                break
            self.num_computed = end = end + 1
            self.tokens.append(placeholder(0))
            self._keep_scores(end, [sampled])
            self._take(end, sampled.token_id, update)
        return end, update if update.token_ids or update.finish_reason else None

    def update(self, finish_reason: str | None = None) -> Update:
        cached = self.num_cached_tokens or 0
        return Update(self.index, num_cached_tokens=cached, finish_reason=finish_reason)

    def failure(self, error: EngineError) -> Update:
        return replace(self.update("error"), error=error.with_traceback(None))

    def _keep_scores(self, end: int, results: Sequence[SampledToken]) -> None:
        if any(sampled.token_id < 0 for sampled in results):
            if self.matcher or self.sampling.rules_out_tokens:
                fields = "grammar, allowed_token_ids, bad_words and min_tokens"
                raise DeadEndError(f"no token can follow: the request's {fields} rule out all")
            raise EngineError("no token can follow: the logits are not finite")
        for position, sampled in enumerate(results, end + 1 - len(results)):
            if position < self._num_prompt and self.prompt_logprobs is not None:
                self.prompt_logprobs[position - 1 : position] = [sampled]  # Perhaps known by now.
            elif self._has_logprobs:
                self._unsent.append(sampled)

    def _take(self, position: int, token_id: int, update: Update) -> None:
        """Puts a drawn token in place of the placeholder."""
        if self.matcher and self.matcher.refuses(token_id):
            del self.tokens[position:], self._unsent[-1:]
            self.num_computed = position - 1  # The same position is drawn again.
            return
        if self.max_tokens == 0:
            update.finish_reason = "length"
            return
        self.tokens[position] = token_id
        goes_on = self._complete_at is None and token_id not in self.sampling.end_ids
        num_forced = self._follow([token_id]) if goes_on else 0
        # Forced tokens go out at once, unless they must wait a step for their logprobs.
        stop = position + 1 + (0 if self._has_logprobs else num_forced)
        while self._num_sent < stop and not update.finish_reason:
            self._send_next(update)

    def _follow(self, sampled_ids: list[int]) -> int:
        """Appends the tokens that the guide forces after these, and returns how many."""
        if self.matcher is None:
            return 0
        forced = self.matcher.follow(sampled_ids, jumps=not self.sampling.rules_out_tokens)
        if self.matcher.is_complete and (sampled_ids or forced):
            self._complete_at = len(self.tokens) + len(forced)
        elif self.matcher.has_retired:
            self.matcher = None
        forced = forced[: max(0, self._num_prompt + self.max_tokens - len(self.tokens))]
        self.tokens += forced
        return len(forced)

    def _send_next(self, update: Update) -> None:
        params, token_id = self.sampling.params, self.tokens[self._num_sent]
        self._num_sent += 1
        num_output = self._num_sent - self._num_prompt
        update.token_ids.append(token_id)
        if self._has_logprobs:
            update.logprobs.append(self._unsent.pop(0))
        is_end = token_id in self.sampling.end_ids
        if not is_end or params.include_stop_str_in_output:
            update.text += self.text.push(token_id, may_stop=num_output > params.min_tokens)

        if is_end or self.text.stopped_by is not None or self._num_sent == self._complete_at:
            update.finish_reason = "stop"
            named = token_id in self.sampling.stop_ids
            update.stop_reason = token_id if named else self.text.stopped_by
        elif num_output == self.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            update.text += self.text.flush()
