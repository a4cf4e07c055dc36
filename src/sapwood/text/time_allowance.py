"""Bounds the processor time that a request's own patterns may take between steps."""

import time

from sapwood.core.errors import DeadEndError

MAX_SHARES = 40  # However many requests share an allowance, each token tops it up by this part.


class TimeAllowance:
    """A bucket of this thread's time. It starts full, and each token tops it up a little."""

    def __init__(self, most_s: float, per_token_s: float, problem: str) -> None:
        self._left_s = self._most_s = most_s
        self._per_token_s, self._problem = per_token_s, problem
        self._whole_top_up_s, self._num_shares = per_token_s, 0

    def share(self) -> None:
        """One more request draws on it, so each one's tokens top it up by less."""
        self._num_shares += 1
        self._per_token_s = self._whole_top_up_s / min(self._num_shares, MAX_SHARES)

    def begin(self, num_tokens: int = 1) -> float:
        """Returns the time to give to `end`."""
        self._check()
        self._left_s = min(self._most_s, self._left_s + num_tokens * self._per_token_s)
        return time.thread_time()

    def end(self, began: float, free_s: float = 0) -> float:
        """Returns the time that was spent. As much as `free_s` of it is not charged."""
        spent_s = time.thread_time() - began
        self._left_s += min(0, free_s - spent_s)
        self._check()
        return spent_s

    def _check(self) -> None:
        if self._left_s < 0:
            raise DeadEndError(self._problem)
