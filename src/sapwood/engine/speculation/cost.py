"""How a step's time grows with its tokens, learned from the steps that run."""

import numpy as np

# Time is flat while reading the weights bounds it, and then rises. These are the candidates for
# the number of tokens at which it bends, and for how sharply.
KNEES, SHARPNESSES = (x.ravel() for x in np.meshgrid(np.geomspace(0.5, 512, 41), [1, 1.4, 2, 3]))
FIRST_GUESS = np.abs(np.log(KNEES / 4)) + np.abs(np.log(SHARPNESSES / 2))
MEMORY = 0.98  # The share of each candidate's error that is kept at each new step.
WORST_ERROR = 0.4  # In the log of a time. Beyond it the machine was busy with something else.


class StepCost:
    """Predicts a step's time from its number of tokens.

    Each step is compared with the one before, since the machine's speed drifts.
    """

    def __init__(self) -> None:
        self._errors = 0.001 * FIRST_GUESS
        self._last: tuple[int, float] | None = None
        self._level = 0.0
        self._choose()

    def __call__(self, num_tokens: int) -> float:
        """In seconds; 0 until a step has been seen."""
        return self._level * self._shape(num_tokens)

    def observe(self, num_tokens: int, elapsed_s: float) -> None:
        elapsed_s = max(elapsed_s, 1e-9)
        if self._last and self._last[0] != num_tokens:
            after, before = (
                np.log1p((n / KNEES) ** SHARPNESSES) for n in (num_tokens, self._last[0])
            )
            errors = np.abs((after - before) / SHARPNESSES - np.log(elapsed_s / self._last[1]))
            self._errors = MEMORY * self._errors + np.minimum(errors, errors.min() + WORST_ERROR)
            usual_s = self(num_tokens)
            self._choose()
            self._level = usual_s / self._shape(num_tokens)
        self._last, level = (num_tokens, elapsed_s), elapsed_s / self._shape(num_tokens)
        # One slow step moves it only a little, or a drafter could be priced out for good.
        self._level = min(level, 0.8 * self._level + 0.2 * min(level, 2 * self._level) or level)

    def _choose(self) -> None:
        best = self._errors.argmin()
        self._knee, self._sharpness = float(KNEES[best]), float(SHARPNESSES[best])

    def _shape(self, num_tokens: int) -> float:
        return float((1 + (num_tokens / self._knee) ** self._sharpness) ** (1 / self._sharpness))
