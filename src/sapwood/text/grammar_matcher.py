"""Holds one reply to its constraint, a token at a time."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sapwood.core.errors import EngineError, first_line
from sapwood.text.thinking import ThinkingCounter

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_FORCED_TOKENS = 128  # At once: a grammar can force text without end.
# This runs between steps, so a grammar gets a time allowance that each token tops up.
FIRST_ALLOWANCE_S, ALLOWANCE_PER_TOKEN_S = 0.5, 0.02


class ToolCallBranch(NamedTuple):
    """Recognises a place where a call may open and prose may not.

    A mask there turns a model that wanted prose into one that calls, again and again. So the draw
    is free, and if the grammar refuses it, it is made again among the tokens that open no call.
    """

    marker_ids: list[int]
    opener_bits: int  # A bit for each token that could begin the marker.
    prose_id: int


class GrammarMatcher:
    def __init__(
        self,
        matcher: "LLMatcher | None",
        meter: ThinkingCounter,
        encode: Callable[[str], list[int]],
        fork: ToolCallBranch | None,
    ) -> None:
        self.allowed = b""  # For the next draw: a bit for each token, or empty for all.
        self._matcher, self._meter, self._encode = matcher, meter, encode
        self._fork, self._mask = fork, b""
        self._allowance_s = FIRST_ALLOWANCE_S

    @property
    def is_complete(self) -> bool:
        """Nothing may follow but an end token."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def has_retired(self) -> bool:
        return self._matcher is None and self._meter.is_over

    def copy(self) -> "GrammarMatcher":
        """One that can follow a draft, and leave this one as it is."""
        other = copy.copy(self)
        other._matcher, other._meter = (
            self._matcher and self._matcher.deep_copy(),
            copy.copy(self._meter),
        )
        return other

    def may_take(self, token_id: int) -> bool:
        return not self._mask or self._allows(token_id)

    def follow(self, token_ids: Sequence[int], *, jumps: bool) -> list[int]:
        """Takes drawn tokens, and returns those that must come next, having taken them too.

        Unless it `jumps`, what the grammar forces is left for the masks to force.
        """
        began = time.thread_time()
        self._take(token_ids)
        forced = self._encode(closing) if (closing := self._meter.closing_due()) else []
        self._take(forced)
        if (matcher := self._matcher) is None:
            return forced
        if jumps:
            self._take(more := matcher.compute_ff_tokens()[:MAX_FORCED_TOKENS])
            forced += more
        self.allowed = self._mask = matcher.compute_bitmask()
        if (fork := self._fork) and self._allows(fork.marker_ids[0]) > self._allows(fork.prose_id):
            is_fork = matcher.validate_tokens(fork.marker_ids) == len(fork.marker_ids)
            self.allowed = b"" if is_fork else self._mask
        if matcher.is_error():
            raise EngineError(f"the grammar cannot go on: {first_line(matcher.get_error())}")
        self._allowance_s = min(FIRST_ALLOWANCE_S, self._allowance_s + ALLOWANCE_PER_TOKEN_S)
        self._allowance_s -= time.thread_time() - began
        if self._allowance_s < 0:
            raise EngineError("the grammar takes too long to follow")
        return forced

    def refuses(self, token_id: int) -> bool:
        """Whether a free draw at a fork must be made again."""
        if self._fork is None or self._allows(token_id):
            return False
        others = int.from_bytes(self._mask, "little") & ~self._fork.opener_bits
        self.allowed = others.to_bytes(len(self._mask), "little") if others else self._mask
        return True

    def _allows(self, token_id: int) -> bool:
        return bool(self._mask[token_id // 8] >> token_id % 8 & 1)

    def _take(self, token_ids: Sequence[int]) -> None:
        self._meter.push(token_ids)
        if token_ids and self._matcher is not None:
            self._matcher.consume_tokens(list(token_ids))
