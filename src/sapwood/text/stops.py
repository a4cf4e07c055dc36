"""Finds stop strings and stop patterns in a growing text."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from sapwood.core.errors import DeadEndError, RequestError, first_line
from sapwood.text.time_allowance import TimeAllowance

MAX_REPEATS = 10_000  # The product of a pattern's {n,m} counts, which compiling unrolls.
MAX_UNROLLED_CHARS = 1 << 18  # Of all the patterns that are submitted together.
# Patterns run between steps, so those that are submitted together share an allowance of time.
MAX_SEARCH_S, MOST_ALLOWANCE_S, ALLOWANCE_PER_TOKEN_S = 0.05, 0.1, 0.02
TOO_SLOW = "stop_regex takes too long to match"


class StopMatch(NamedTuple):
    """Where a stop was found in a text."""

    end: int  # First, so that the least match is the one that ends earliest.
    start: int
    stop: str


class Stop(Protocol):
    """Something that ends a reply where its text matches."""

    def find(self, text: str, start: int) -> StopMatch | None: ...

    def first_possible(self, text: str, start: int) -> int:
        """The first index from `start` where more text could complete a match."""


class StopString:
    """One of a request's `stop`."""

    def __init__(self, stop: str) -> None:
        self.stop = stop

    def find(self, text: str, start: int) -> StopMatch | None:
        at = text.find(self.stop, start)
        return StopMatch(at + len(self.stop), at, self.stop) if at >= 0 else None

    def first_possible(self, text: str, start: int) -> int:
        at = max(start, len(text) - len(self.stop) + 1)
        while (at := text.find(self.stop[0], at)) >= 0:
            if self.stop.startswith(text[at:]):
                return at
            at += 1
        return len(text)


class StopPattern:
    """One of a request's `stop_regex`."""

    def __init__(self, pattern: str) -> None:
        import regex  # Unlike `re`, it has partial matches and time limits.

        try:
            self._pattern = regex.compile(pattern)
        except Exception as error:  # Besides regex.error, odd flags raise KeyError and others.
            raise RequestError(f"stop_regex: {first_line(error)}", "stop_regex") from None
        finally:
            regex.purge()  # The library would keep hundreds of patterns, whatever their size.

    def find(self, text: str, start: int) -> StopMatch | None:
        return self._search(text, start, partial=False)

    def first_possible(self, text: str, start: int) -> int:
        match = self._search(text, start, partial=True)
        return match.start if match else len(text)

    def _search(self, text: str, start: int, *, partial: bool) -> StopMatch | None:
        try:
            found = self._pattern.search(text, start, partial=partial, timeout=MAX_SEARCH_S)
        except (TimeoutError, MemoryError):
            raise DeadEndError(TOO_SLOW) from None
        return StopMatch(found.end(), found.start(), self._pattern.pattern) if found else None


class StopPatterns:
    """Compiles the patterns of requests that are submitted together, each once, within limits."""

    def __init__(self) -> None:
        self.allowance = TimeAllowance(MOST_ALLOWANCE_S, ALLOWANCE_PER_TOKEN_S, TOO_SLOW)
        self._compiled: dict[str, StopPattern] = {}
        self._num_unrolled = 0

    def compile(self, patterns: Iterable[str]) -> list[StopPattern]:
        for pattern in set(patterns := list(patterns)) - self._compiled.keys():
            self._num_unrolled += _unrolled_chars(pattern)
            if self._num_unrolled > MAX_UNROLLED_CHARS:
                raise RequestError(
                    f"stop_regex has over {MAX_UNROLLED_CHARS:,} characters in all, once its "
                    "counted repeats are written out",
                    "stop_regex",
                )
            self._compiled[pattern] = StopPattern(pattern)
        return [self._compiled[pattern] for pattern in patterns]


def _unrolled_chars(pattern: str) -> int:
    """An upper bound, which takes each count to repeat the whole pattern."""
    counts = re.findall(r"\{[\s,]*(\d[\d\s]*)", pattern)
    repeats = math.prod(int("".join(count.split())) or 1 for count in counts)
    # In a verbose pattern, a comment could hide a count's later digits.
    if repeats > MAX_REPEATS or re.search(r"\{[\d\s,]*#", pattern):
        raise RequestError(f"stop_regex repeats over {MAX_REPEATS} times", "stop_regex")
    # Full case folding turns a set into a hundred branches.
    folds = re.search(r"\(\?[\w\s]*(f|V\s*1)", pattern)
    return len(pattern) * repeats * (100 if folds else 1)
