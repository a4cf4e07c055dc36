"""When requests are due."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from sapwood.bench.calls import Call

UNITS = {
    "concurrency": "Requests at once",
    "poisson": "Requests offered a second",
    "bursts": "Requests offered a second, in bursts",
    "trace": "Times the trace's own speed",
}


@dataclass(frozen=True)
class Load:
    """How a run's requests arrive, and how many."""

    arrivals: str  # A key of UNITS.
    level: float
    burst: int = 1

    def __str__(self) -> str:
        unit = {"concurrency": " at once", "poisson": "/s", "bursts": "/s, bursts", "trace": "x"}
        return f"{self.level:g}{unit[self.arrivals]}"

    def offsets(self, calls: Sequence[Call], seed: int) -> list[float] | None:
        """Returns when each conversation starts, in seconds; None at a fixed concurrency."""
        if self.arrivals == "concurrency":
            return None
        firsts = [index for index, call in enumerate(calls) if not call.follows]
        if self.arrivals == "trace":
            times = [calls[index].time_s or 0 for index in firsts]
            return [(time_s - times[0]) / self.level for time_s in times]
        if self.arrivals == "bursts":
            return [firsts[i - i % self.burst] / self.level for i in range(len(firsts))]
        # Given their number, Poisson arrivals are uniform. Drawn so, a short run has the rate
        # that was asked for, and every rate has the same pattern.
        rng, span_s = Random(seed), len(calls) / self.level
        return [0.0, *sorted(rng.random() * span_s for _ in firsts[1:])]

    def rate(self, calls: Sequence[Call]) -> float | None:
        """Returns the requests offered each second."""
        if self.arrivals != "trace":
            return None if self.arrivals == "concurrency" else self.level
        span_s = (calls[-1].time_s or 0) - (calls[0].time_s or 0)
        return (len(calls) - 1) * self.level / span_s if span_s else None
