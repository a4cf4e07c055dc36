"""Finds stop strings and stop patterns in a growing text."""

import math
import re
import time
from typing import NamedTuple, Protocol

from sapwood.core.errors import EngineError, RequestError, first_line

MAX_REPEATS = 10_000  # The product of a pattern's {n,m} counts, which compiling unrolls.
# Patterns run between steps, so each gets a time allowance that grows with the reply.
FIRST_ALLOWANCE_S, ALLOWANCE_PER_TOKEN_S = 0.05, 0.0005


class Match(NamedTuple):
    end: int  # First, so that the least match is the one that ends earliest.
    start: int
    stop: str


class Stop(Protocol):
    def find(self, text: str, start: int) -> Match | None: ...

    def first_possible(self, text: str, start: int) -> int:
        """The first index from `start` where more text could complete a match."""


class StopString:
    def __init__(self, stop: str) -> None:
        self.stop = stop

    def find(self, text: str, start: int) -> Match | None:
        at = text.find(self.stop, start)
        return Match(at + len(self.stop), at, self.stop) if at >= 0 else None

    def first_possible(self, text: str, start: int) -> int:
        at = max(start, len(text) - len(self.stop) + 1)
        while (at := text.find(self.stop[0], at)) >= 0:
            if self.stop.startswith(text[at:]):
                return at
            at += 1
        return len(text)


class StopPattern:
    def __init__(self, pattern: str) -> None:
        import regex  # Unlike `re`, it has partial matches and time limits.

        counts = re.findall(r"\{[\s,]*(\d[\d\s]*)", pattern)
        if math.prod(int("".join(count.split())) or 1 for count in counts) > MAX_REPEATS:
            raise RequestError(f"stop_regex repeats over {MAX_REPEATS} times", "stop_regex")
        try:
            self._pattern = regex.compile(pattern)
        except Exception as error:  # Besides regex.error, odd flags raise KeyError and others.
            raise RequestError(f"stop_regex: {first_line(error)}", "stop_regex") from None
        self._allowance_s = FIRST_ALLOWANCE_S

    def find(self, text: str, start: int) -> Match | None:
        return self._search(text, start, partial=False)

    def first_possible(self, text: str, start: int) -> int:
        self._allowance_s = min(FIRST_ALLOWANCE_S, self._allowance_s + ALLOWANCE_PER_TOKEN_S)
        match = self._search(text, start, partial=True)
        return match.start if match else len(text)

    def _search(self, text: str, start: int, *, partial: bool) -> Match | None:
        began = time.thread_time()
        try:
            if self._allowance_s <= 0:
                raise TimeoutError
            found = self._pattern.search(text, start, partial=partial, timeout=FIRST_ALLOWANCE_S)
        except TimeoutError:
            raise EngineError("stop_regex takes too long to match") from None
        self._allowance_s -= time.thread_time() - began
        return Match(found.end(), found.start(), self._pattern.pattern) if found else None
