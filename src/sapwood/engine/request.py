"""One choice of one prompt, from its first token to its last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sapwood.cache.prefix_cache import Lease
from sapwood.core.batch import Chunk, Drawn, placeholder
from sapwood.core.errors import EngineError
from sapwood.core.outputs import Update
from sapwood.engine.sampling import Sampling
from sapwood.text.stream import TextStream

Listener = Callable[[Update], None]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    num_truncated: int = 0  # Dropped from its start, at the caller's wish.


@dataclass(eq=False)
class Request:
    """
    tokens:  | prompt ........................ | output ...... | placeholder |
             | confirmed ...... | in flight .. | backlog ................... |
             | computed ...................... |
    """

    prompt: Prompt
    sampling: Sampling
    text: TextStream
    max_tokens: int
    noise_seed: int
    priority: int = 0
    cache_salt: str | None = None
    prompt_logprobs: list[Drawn] | None = None  # A list, if they are wanted.

    # Set on submission.
    index: int = 0
    listener: Listener = lambda update: None

    # The scheduler's.
    tokens: list[int] = field(init=False)
    rank: tuple[int, int] = (0, 0)  # (priority, arrival): the least goes first.
    lease: Lease | None = None
    num_computed: int = 0
    num_confirmed: int = 0
    num_cached_tokens: int | None = None  # At its first admission.
    is_finished: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)

    @property
    def backlog(self) -> int:
        """Tokens that can be computed now."""
        if self.tokens[-1] < 0:
            is_last = len(self.tokens) - len(self.prompt.token_ids) >= self.max_tokens
            if is_last or self.sampling.needs_last_token:
                return 0
        return len(self.tokens) - self.num_computed

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. A cache hit must end before it."""
        if self.prompt_logprobs is not None and len(self.tokens) == len(self.prompt.token_ids):
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    def chunk(self, num_tokens: int) -> Chunk:
        assert self.lease is not None
        start, end = self.num_computed, self.num_computed + num_tokens
        scored = self.tokens[max(start, self.first_output) + 1 : end + 1]
        draws = [self.sampling.score(token_id) for token_id in scored]
        if end == len(self.tokens):
            draws.append(
                self.sampling.draw(self.tokens, len(self.prompt.token_ids), self.noise_seed)
            )
        return Chunk(self.tokens[start:end], start, self.lease.page_ids, draws)

    def advance(self, num_tokens: int, last_draw_index: int) -> None:
        """Counts a chunk as computed once it is launched, so that the next can be planned."""
        self.num_computed += num_tokens
        if self.num_computed == len(self.tokens):
            self.tokens.append(placeholder(last_draw_index))

    def accept(self, end: int, results: Sequence[Drawn]) -> Update | None:
        """Takes the results of the chunk that ended at position `end`."""
        if any(drawn.token_id < 0 for drawn in results):
            raise EngineError(
                "no token can follow: the request rules them all out, or the logits are not finite"
            )
        has_sample = self.tokens[end] < 0
        if self.prompt_logprobs is not None:
            self.prompt_logprobs += results[: len(results) - has_sample]
        return self._fill(end, results[-1]) if has_sample else None

    def update(self, finish_reason: str | None = None, error: str | None = None) -> Update:
        cached = self.num_cached_tokens or 0
        return Update(
            self.index, num_cached_tokens=cached, finish_reason=finish_reason, error=error
        )

    def _fill(self, position: int, drawn: Drawn) -> Update:
        params, update, token_id = self.sampling.params, self.update(), drawn.token_id
        num_output = position - len(self.prompt.token_ids) + 1
        if num_output == 1:
            update.prompt_logprobs = self.prompt_logprobs
        if self.max_tokens == 0:
            update.finish_reason = "length"
            return update

        self.tokens[position] = token_id
        update.token_ids.append(token_id)
        if params.logprobs is not None:
            update.logprobs.append(drawn)
        is_end = token_id in self.sampling.end_ids
        if not is_end or params.include_stop_str_in_output:
            update.text = self.text.push(token_id, may_stop=num_output > params.min_tokens)

        if is_end or self.text.stopped_by is not None:
            update.finish_reason = "stop"
            named = token_id in self.sampling.stop_ids
            update.stop_reason = token_id if named else self.text.stopped_by
        elif num_output == self.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            update.text += self.text.flush()
        return update
