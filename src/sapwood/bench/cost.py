"""What replicas cost, and when a move pays for itself."""

import math
from dataclasses import dataclass

from sapwood.bench.options import CostOptions, per_server
from sapwood.bench.results import Results, Run, read_results
from sapwood.core.errors import LoadError

HOURS_PER_MONTH = 730
SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Estimate:
    """What a deployment costs, in dollars. A figure is None if an input for it is missing."""

    name: str | None = None
    goodput_per_s: float | None = None
    replicas: int | None = None  # None if the server never held the target.
    per_month: float | None = None
    per_1k_requests: float | None = None
    per_1k_tokens: float | None = None
    saving_per_month: float | None = None
    payback_months: float | None = None


def best_runs(results: Results) -> dict[tuple[str, str], Run | None]:
    """For each server and cache, the run with most goodput of those that held the target."""
    best: dict[tuple[str, str], Run | None] = {}
    for run in results.runs:
        rival = best.setdefault((run.server, run.cache), None)
        if run.holds and run.goodput_per_s > (rival.goodput_per_s if rival else 0):
            best[run.server, run.cache] = run
    return best


def replicas_for(peak_rate: float, run: Run) -> int:
    return max(1, math.ceil(round(peak_rate / run.goodput_per_s, 9)))


def per_thousand(price_per_hour: float | None, per_s: float | None) -> float | None:
    """The price of a thousand of something, from a replica that is always this busy."""
    if price_per_hour is None or not per_s:
        return None
    return price_per_hour / SECONDS_PER_HOUR / per_s * 1000


def estimates(options: CostOptions) -> list[Estimate]:
    if not options.bench or not options.peak_rate:
        [price] = per_server(options.price_per_hour, 1, "--price-per-hour")
        return [_estimate(options, price or 0, options.replicas or 1, options.output_tokens)]
    mean_rate = (options.requests_per_month or 0) / (HOURS_PER_MONTH * SECONDS_PER_HOUR)
    if mean_rate > options.peak_rate:
        raise LoadError(f"--requests-per-month averages {mean_rate:.3g} a second, over --peak-rate")
    results = read_results(options.bench)
    if not results.runs:
        raise LoadError(f"{options.bench} holds no runs")
    given = per_server(options.price_per_hour, len(results.servers), "--price-per-hour")
    prices = {
        server.label: server.price_per_hour if price is None else price
        for server, price in zip(results.servers, given, strict=True)
    }
    found = []
    for (label, cache), run in best_runs(results).items():
        name = f"{label}, {cache}"
        if (price := prices.get(label)) is None:
            raise LoadError(f"{options.bench} has no price for {label}: give --price-per-hour")
        if run is None:
            found.append(Estimate(name))
            continue
        tokens = options.output_tokens or (run.output_tokens or 0) / max(1, run.completed)
        replicas = replicas_for(options.peak_rate, run)
        found.append(_estimate(options, price, replicas, tokens, name, run.goodput_per_s))
    return found


def _estimate(
    options: CostOptions,
    price_per_hour: float,
    replicas: int,
    output_tokens: float | None,
    name: str | None = None,
    goodput_per_s: float | None = None,
) -> Estimate:
    per_replica = price_per_hour * HOURS_PER_MONTH
    per_1k_requests = per_1k_tokens = saving = payback = None
    if options.requests_per_month:
        per_1k_requests = replicas * per_replica / options.requests_per_month * 1000
        per_1k_tokens = per_1k_requests / output_tokens if output_tokens else None
    if options.current_replicas:
        saving = (options.current_replicas - replicas) * per_replica
        if saving > 0 and options.migration_cost is not None:
            payback = options.migration_cost / saving
    return Estimate(
        name=name,
        goodput_per_s=goodput_per_s,
        replicas=replicas,
        per_month=replicas * per_replica,
        per_1k_requests=per_1k_requests,
        per_1k_tokens=per_1k_tokens,
        saving_per_month=saving,
        payback_months=payback,
    )
