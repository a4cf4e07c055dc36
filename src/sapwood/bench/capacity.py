"""Searches for the highest load that holds the target."""

import math
from collections.abc import Callable, Sequence

from sapwood.bench.results import Capacity, Run

PRECISION = 1.05
MAX_TRIALS = 14
IDLE_IN_FLIGHT = 0.25  # Requests so seldom overlap that a lower rate would do no better.


def search(trial: Callable[[float], Run], level: float) -> None:
    """Doubles or halves the level until the answer changes, then bisects."""
    held, missed = 0.0, math.inf
    for _ in range(MAX_TRIALS):
        run = trial(level := float(f"{level:.3g}"))
        held, missed = (level, missed) if run.holds else (held, level)
        if missed <= held * PRECISION or (not held and run.mean_in_flight < IDLE_IN_FLIGHT):
            return
        if not held:
            level /= 2
        else:
            level = held * 2 if missed == math.inf else math.sqrt(held * missed)


def conclude(trials: Sequence[Run]) -> Capacity:
    best = max((run for run in trials if run.holds), key=lambda run: run.load, default=None)
    above = min((run for run in trials if run.missed), key=lambda run: run.load, default=None)
    return Capacity(
        server=trials[0].server,
        cache=trials[0].cache,
        rate_per_s=best.offered_per_s if best else None,
        limit=above.missed if above and above.missed else "no higher rate was tried",
    )
