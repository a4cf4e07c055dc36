"""Sizes steps by how long they take, so that a long prompt does not freeze other streams."""

import math
from collections import deque

TARGET_STEP_S = 0.25
# With fewer tokens than this, a step's time goes on reading the weights.
MIN_PROMPT_TOKENS = 32


class TokenBudget:
    """Chooses each step's number of tokens from the measured speed of prefill."""

    def __init__(self, max_tokens: int, num_stages: int = 1) -> None:
        self._max_tokens = max_tokens
        self._tokens_per_s = 0.0
        self._sizes = deque[int](maxlen=num_stages)  # Of the last steps.

    def budget(self, num_running: int, *, has_streams: bool) -> int:
        """With no stream to hold up, steps only need to be short enough to notice new requests."""
        target_s = TARGET_STEP_S if has_streams else 4 * TARGET_STEP_S
        least = num_running + MIN_PROMPT_TOKENS
        return min(self._max_tokens, max(least, int(self._tokens_per_s * target_s)))

    def seconds_per_token(self) -> float:
        """The time that a prompt token takes. Infinite until some prefill has been timed."""
        return 1 / self._tokens_per_s if self._tokens_per_s else math.inf

    def observe(self, num_tokens: int, elapsed_s: float) -> None:
        self._sizes.append(num_tokens)
        # A step that follows a larger one through a pipeline takes that one's time.
        if num_tokens >= max(MIN_PROMPT_TOKENS, *self._sizes):
            self._tokens_per_s = num_tokens / max(elapsed_s, 1e-9)
