"""Runs a grammar's checks on the values that its matcher captures."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING

from sapwood.core.constraints import CHECK_PREFIX, ValueCheck
from sapwood.core.errors import DeadEndError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A search for a way on gives the token the benefit of the doubt once it passes any of these.
MAX_DEPTH, MAX_TRIALS, MAX_OPTIONS, MAX_FORCED_BYTES = 4, 96, 64, 256
NO_WAY_ON = "no token can follow: each would finish a value that breaks the schema"


class GrammarChecks:
    """The checks of one reply. A shallow copy is independent of it."""

    def __init__(self, checks: Sequence[ValueCheck]) -> None:
        self._checks = {f"{CHECK_PREFIX}{index}": x for index, x in enumerate(checks)}
        self._num_passed = 0  # How many of the matcher's captures have been checked.

    def __bool__(self) -> bool:
        return bool(self._checks)

    def failure(self, matcher: "LLMatcher", token_id: int) -> str | None:
        """Names a check that fails if the token is taken, whichever tokens come after it."""
        looks_ahead = any(x.is_binding for x in self._checks.values())
        return self._search(matcher, token_id, MAX_DEPTH * looks_ahead, count())

    def follow(self, matcher: "LLMatcher") -> None:
        """Checks what has been taken, since a value can be finished by tokens never sampled."""
        captures = matcher.get_captures()
        while failed := self._first_failure(captures):
            self.give_up(failed)
        self._num_passed = len(captures)

    def give_up(self, name: str) -> None:
        """Drops a check that leaves no way on, or fails the request if it is binding."""
        if self._checks[name].is_binding:
            raise DeadEndError(NO_WAY_ON)
        self._checks = {key: x for key, x in self._checks.items() if key != name}

    def _search(
        self, matcher: "LLMatcher", token_id: int, depth: int, trials: Iterator[int]
    ) -> str | None:
        trial = matcher.deep_copy()
        trial.consume_token(token_id)
        num_forced = len(trial.compute_ff_bytes())  # This also captures what they finish.
        if len(captures := trial.get_captures()) > self._num_passed:
            return self._first_failure(captures)
        if not depth or num_forced > MAX_FORCED_BYTES or trial.is_stopped():
            return None
        if num_forced:
            trial.consume_tokens(trial.compute_ff_tokens())
        options, failed = int.from_bytes(trial.compute_bitmask(), "little"), None
        if options.bit_count() > MAX_OPTIONS:
            return None
        while options:
            options ^= 1 << (option := options.bit_length() - 1)
            if next(trials) > MAX_TRIALS:
                return None
            if (failed := self._search(trial, option, depth - 1, trials)) is None:
                return None
        return failed

    def _first_failure(self, captures: list[tuple[str, bytes]]) -> str | None:
        for name, text in captures[self._num_passed :]:
            if name in self._checks and not self._checks[name].passes(text.decode()):
                return name
        return None
