"""Turns a run's outcomes into figures, and says whether they hold the target."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median

from sapwood.bench.client import Outcome
from sapwood.bench.results import Figures, Percentiles, Target

MAX_REASONS = 10
MAX_QUEUE_GROWTH = 0.05  # Waiting gained per second: about how far load is over capacity.
MIN_SPAN_IN_REPLIES = 2


def percentiles(values: Iterable[float]) -> Percentiles:
    """Computes percentiles, interpolating between neighbouring values."""
    if not (ordered := sorted(values)):
        return Percentiles()

    def at(share: float) -> float:
        below, part = divmod(share * (len(ordered) - 1), 1)
        low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
        return low + (high - low) * part

    return Percentiles(p50=at(0.5), p95=at(0.95), p99=at(0.99))


def summarise(
    outcomes: Sequence[Outcome],
    target: Target,
    offered_per_s: float | None = None,
    *,
    must_be_steady: bool,
) -> Figures:
    done = [x for x in outcomes if not x.failure]
    good = [x for x in done if _meets(x, target)]
    duration_s = max(x.ended for x in outcomes) - min(x.due for x in outcomes)
    if offered_per_s:  # The lull after the last arrivals counts, or goodput could pass the load.
        duration_s = max(duration_s, len(outcomes) / offered_per_s)
    output_tokens, good_tokens = _total(done, "output_tokens"), _total(good, "output_tokens")
    missed = None
    if (len(outcomes) - len(done)) / len(outcomes) > target.max_error_rate:
        missed = "too many failed"
    elif len(good) / len(done) < target.attainment:
        missed = "too slow"
    elif must_be_steady:
        missed = _unsteadiness(done)
    return Figures(
        completed=len(done),
        failed=len(outcomes) - len(done),
        good=len(good),
        duration_s=duration_s,
        prompt_tokens=_total(done, "prompt_tokens"),
        cached_tokens=_total(done, "cached_tokens"),
        output_tokens=output_tokens,
        requests_per_s=len(done) / duration_s,
        output_tokens_per_s=None if output_tokens is None else output_tokens / duration_s,
        goodput_per_s=len(good) / duration_s,
        good_tokens_per_s=None if good_tokens is None else good_tokens / duration_s,
        ttft_s=percentiles(x.ttft for x in done),
        tpot_s=percentiles(tpot for x in done if (tpot := x.tpot) is not None),
        e2e_s=percentiles(x.e2e for x in done),
        chunk_gap_s=percentiles(b - a for x in done for a, b in pairwise(x.chunk_times)),
        mean_in_flight=sum(x.e2e for x in outcomes) / duration_s,
        missed=missed,
        failures=dict(Counter(x.failure for x in outcomes if x.failure).most_common(MAX_REASONS)),
    )


def _meets(outcome: Outcome, target: Target) -> bool:
    if "tpot" in target.limits_s and outcome.reply.output_tokens is None:
        return False
    return all((getattr(outcome, name) or 0) <= limit for name, limit in target.limits_s.items())


def _total(outcomes: Sequence[Outcome], name: str) -> int | None:
    counts = [count for x in outcomes if (count := getattr(x.reply, name)) is not None]
    return sum(counts) if counts or not outcomes else None


def _unsteadiness(done: Sequence[Outcome]) -> str | None:
    """Says why a run that met its target could not have kept that rate up, if so."""
    ordered = sorted(done, key=lambda x: x.due)
    early, late = ordered[: len(ordered) // 3 + 1], ordered[-(len(ordered) // 3 + 1) :]
    growth_s = median(x.ttft for x in late) - median(x.ttft for x in early)
    if growth_s > MAX_QUEUE_GROWTH * (median(x.due for x in late) - median(x.due for x in early)):
        return "queue grew"
    if ordered[-1].due - ordered[0].due < MIN_SPAN_IN_REPLIES * median(x.e2e for x in done):
        return "too few --requests to tell"
    return None
