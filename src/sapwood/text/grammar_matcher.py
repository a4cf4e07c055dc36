"""Holds one reply to its constraint, a token at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sapwood.core.constraints import ValueCheck
from sapwood.core.errors import DeadEndError, first_line
from sapwood.text.grammar_checks import GrammarChecks
from sapwood.text.thinking import ThinkingCounter
from sapwood.text.time_allowance import TimeAllowance

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_FORCED_TOKENS = 128  # In one jump, since a grammar can force text without end.
MAX_FORCED_BYTES = 64 << 10  # llguidance tokenises all that is forced, again for each mask.
# Grammars run between steps, so they have allowances of time: (the most, a top-up for each token).
MASK_ALLOWANCE_S = 0.3, 0.02  # For one request's masks.
FOLLOW_ALLOWANCE_S = 0.25, 0.02  # For taking tokens, shared by requests that came together.
FORCED_TOKEN_S = 1e-5  # Free for each forced token, which has to be tokenised.
MAX_REFUSALS = 64  # Tokens that fail a check at one position. Each costs a step.
MAX_DRAFTED_MASK_S = 0.003  # A grammar whose masks take longer is not worth drafting under.
TOO_SLOW = "the grammar takes too long to follow"


def follow_allowance() -> TimeAllowance:
    return TimeAllowance(*FOLLOW_ALLOWANCE_S, TOO_SLOW)


class ToolCallBranch(NamedTuple):
    """Recognises a place where a call may open and prose may not.

    A mask there turns a model that wanted prose into one that calls, again and again. So that
    token is sampled freely, and if the grammar refuses it, again among those that open no call.
    """

    marker_ids: list[int]
    opener_bits: int  # A bit for each token that could begin the marker.
    prose_id: int


class GrammarMatcher:
    """Follows a reply's tokens, and says which may come next and which must.

    Masks know nothing of the grammar's checks. A sampled token is first tried on a copy, and if it
    leads only to values that fail one, the position is sampled again without it.
    """

    def __init__(
        self,
        matcher: "LLMatcher | None",
        checks: Sequence[ValueCheck],
        thinking: ThinkingCounter,
        encode: Callable[[str], list[int]],
        branch: ToolCallBranch | None,
        *,
        jumps: bool,
    ) -> None:
        """If it `jumps`, `follow` returns forced tokens. Otherwise masks force them one by one."""
        self.needs_mask = False
        self.last_mask_s = 0.0
        self._matcher, self._thinking, self._encode = matcher, thinking, encode
        self._branch, self._jumps = branch, jumps
        # The grammar's mask, and the sampler's: that is open at a branch, and loses refused tokens.
        self._mask = self._allowed = b""
        self._checks, self._num_refusals = GrammarChecks(checks), 0
        self._follow_allowance = follow_allowance()
        self._mask_allowance = TimeAllowance(*MASK_ALLOWANCE_S, TOO_SLOW)
        self.first_forced = self.follow([])  # The tokens that every reply must begin with.
        self.compute_mask()

    @property
    def allowed(self) -> bytes:
        """The next token's mask: a bit for each id, or empty if any may come."""
        self.compute_mask()
        return self._allowed

    @property
    def is_complete(self) -> bool:
        """Nothing may follow but an end token."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def has_retired(self) -> bool:
        """Whether nothing is left to enforce: there is no grammar, and the thinking is over."""
        return self._matcher is None and self._thinking.is_over

    def copy(self) -> "GrammarMatcher":
        """A copy shares llguidance's lexer, and so an error in it: give none to another client."""
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        other._thinking = copy.copy(self._thinking)
        other._checks = copy.copy(self._checks)
        other._mask_allowance = copy.copy(self._mask_allowance)
        return other

    def for_choice(self, shared: TimeAllowance) -> "GrammarMatcher":
        """A copy for one more of the requests that came together, and that have this allowance."""
        other = self.copy()
        other._follow_allowance = shared
        shared.share()
        return other

    def may_take(self, token_id: int) -> bool:
        self.compute_mask()
        return not self._mask or (self._allows(token_id) and self._failed_check(token_id) is None)

    def may_draft(self, token_id: int) -> bool:
        """As `may_take`, but it computes no mask, and so may pass a token that a mask would not."""
        if self.last_mask_s > MAX_DRAFTED_MASK_S:
            return False
        if not self.needs_mask or self._matcher is None:
            return self.may_take(token_id)
        is_valid = self._matcher.validate_tokens([token_id]) == 1
        return is_valid and self._failed_check(token_id) is None

    def follow(self, token_ids: Sequence[int]) -> list[int]:
        """Takes sampled tokens, and returns those that must come next, having taken them too."""
        began = self._follow_allowance.begin()
        self._take(token_ids)
        forced = self._encode(closing) if (closing := self._thinking.closing_due()) else []
        self._take(forced)
        if (matcher := self._matcher) is None:
            return forced
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise DeadEndError(f"the grammar forces over {MAX_FORCED_BYTES:,} bytes in a row")
        if self._jumps:
            self._take(more := matcher.compute_ff_tokens()[:MAX_FORCED_TOKENS])
            forced += more
        self._check(matcher)
        if self._checks:
            self._checks.follow(matcher)
            self._num_refusals = 0
        self._follow_allowance.end(began, FORCED_TOKEN_S * len(forced))
        self.needs_mask = True
        return forced

    def compute_mask(self) -> None:
        """Computes the next token's mask, unless it is up to date."""
        if not self.needs_mask or (matcher := self._matcher) is None:
            return
        began, branch = self._mask_allowance.begin(), self._branch
        self._allowed = self._mask = matcher.compute_bitmask()
        if branch and self._allows(branch.marker_ids[0]) > self._allows(branch.prose_id):
            is_branch = matcher.validate_tokens(branch.marker_ids) == len(branch.marker_ids)
            self._allowed = b"" if is_branch else self._mask
        self._check(matcher)
        self.last_mask_s, self.needs_mask = self._mask_allowance.end(began), False

    def refuses(self, token_id: int) -> bool:
        """Whether a token must be sampled again, for a check or at a `ToolCallBranch`."""
        if self._branch is None and not self._checks:
            return False
        self.compute_mask()
        if self._branch and self._mask and not self._allows(token_id):
            others = int.from_bytes(self._mask, "little") & ~self._branch.opener_bits
            self._allowed = others.to_bytes(len(self._mask), "little") if others else self._mask
            return True
        while (failed := self._failed_check(token_id)) is not None:
            others = int.from_bytes(self._allowed or self._mask, "little") & ~(1 << token_id)
            if others and self._num_refusals < MAX_REFUSALS:
                self._allowed = others.to_bytes(len(self._mask), "little")
                self._num_refusals += 1
                return True
            self._checks.give_up(failed)
        return False

    def _failed_check(self, token_id: int) -> str | None:
        if not self._checks or self._matcher is None:
            return None
        began = self._follow_allowance.begin()
        failed = self._checks.failure(self._matcher, token_id)
        self._follow_allowance.end(began)
        return failed

    def _allows(self, token_id: int) -> bool:
        return bool(self._mask[token_id // 8] >> token_id % 8 & 1)

    def _take(self, token_ids: Sequence[int]) -> None:
        self._thinking.push(token_ids)
        if token_ids and self._matcher is not None:
            self._matcher.consume_tokens(list(token_ids))

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            raise DeadEndError(f"the grammar cannot go on: {first_line(matcher.get_error())}")
