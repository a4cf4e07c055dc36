"""The results as tables of text, for the terminal and the report alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.bench import cost
from sapwood.bench.arrivals import Load
from sapwood.bench.results import Percentiles, Results, Run, Target

LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2e": "End to end"}
UNKNOWN = "-"


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted."""

    title: str
    columns: Sequence[str]
    rows: list[list[str]]
    num_labels: int  # The first columns, which hold words; the rest hold figures.


def number(value: float | None) -> str:
    """Formats a value to three significant figures, or all of those before the point."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 1 or not value else f"{number(value * 1000)} ms"


def dollars(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if not 0 < value < 1:
        return f"${value:,.2f}"
    whole, _, part = f"{value:.{5 if value >= 0.001 else 7}f}".partition(".")
    return f"${whole}.{part.rstrip('0'):0<2}"


def describe_target(target: Target) -> str:
    failures = f"at most {target.max_error_rate * 100:g}% of requests fail"
    if not target.limits_s:
        return f"Target: {failures}; no latency limit was set."
    limits = " and ".join(f"{name} <= {seconds(x)}" for name, x in target.limits_s.items())
    return f"Target: {limits} for {target.attainment * 100:g}% of replies, and {failures}."


def run_tables(results: Results) -> list[Table]:
    names = ("Server", "Cache", "Load")
    order = {server.label: index for index, server in enumerate(results.servers)}
    runs = sorted(results.runs, key=lambda x: (x.cache, order[x.server], x.arrivals, x.load))
    counts = ("Completed", "Failed", "Output tokens", "Cached tokens", "Tokens/s", "Goodput/s")
    work = [[*_names(run), _verdict(run), *map(number, _counts(run))] for run in runs]
    waits = [[*_names(x), *map(_milliseconds, (x.ttft_s, x.tpot_s, x.e2e_s))] for x in runs]
    failures = [[*_names(x), reason, number(n)] for x in runs for reason, n in x.failures.items()]
    tables = [
        Table("Work done", (*names, "Target", *counts), work, 4),
        Table("Latency in ms: p50 / p95 / p99", (*names, *LATENCIES.values()), waits, 3),
        Table("Failures", (*names, "Reason", "Requests"), failures, 4),
    ]
    return [table for table in tables if table.rows]


def answer_tables(results: Results) -> list[Table]:
    capacity = [[x.server, x.cache, x.limit, number(x.rate_per_s or 0)] for x in results.capacity]
    columns = ("Server", "Cache", "Limited by", "Requests/s")
    tables = [Table("Capacity", columns, capacity, 3), _cost_table(results)]
    return [table for table in tables if table.rows]


def _cost_table(results: Results) -> Table:
    prices = {server.label: server.price_per_hour for server in results.servers}
    columns = ["Server", "Cache", "Best load", "Goodput/s", "An hour", "1k requests", "1k tokens"]
    if results.peak_rate:
        columns += [f"Replicas for {results.peak_rate:g}/s", "A month"]
    rows = []
    for (label, cache), run in cost.best_runs(results).items():
        price, row = prices[label], [label, cache, "none held"]
        if price is None and not results.peak_rate:
            continue
        if run:
            rates = (run.goodput_per_s, run.good_tokens_per_s)
            row = [*_names(run), number(run.goodput_per_s), dollars(price)]
            row += [dollars(cost.per_thousand(price, rate)) for rate in rates]
            if results.peak_rate:
                replicas = cost.replicas_for(results.peak_rate, run)
                month = None if price is None else replicas * price * cost.HOURS_PER_MONTH
                row += [number(replicas), dollars(month)]
        rows.append(row + [UNKNOWN] * (len(columns) - len(row)))
    return Table("Cost at the best load that held the target", columns, rows, 3)


def _names(run: Run) -> list[str]:
    return [run.server, run.cache, str(Load(run.arrivals, run.load))]


def _verdict(run: Run) -> str:
    return "interrupted" if run.interrupted else run.missed or "held"


def _counts(run: Run) -> list[float | None]:
    tokens = [run.output_tokens, run.cached_tokens, run.output_tokens_per_s]
    return [run.completed, run.failed, *tokens, run.goodput_per_s]


def _milliseconds(spread: Percentiles) -> str:
    return " / ".join(number(None if x is None else x * 1000) for _, x in spread)
