"""Lays out curves of a figure against load. The report's template draws them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapwood.bench.arrivals import UNITS
from sapwood.bench.results import Results, Run
from sapwood.bench.tables import LATENCIES, number, seconds

LEFT, RIGHT, TOP, BOTTOM = 62, 500, 12, 212  # The plot's edges, in a picture of 520 by 256.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
DASHES = {"cold": "6 4", "as-is": "2 3"}


@dataclass(frozen=True)
class Point:
    """One run on a chart, in the picture's coordinates."""

    x: float
    y: float
    holds: bool
    text: str


@dataclass(frozen=True)
class Curve:
    """The runs of one server and cache, joined by a line."""

    name: str
    colour: str
    dashes: str
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    """One figure plotted against load."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    target_y: float | None
    curves: list[Curve]


def charts(results: Results) -> list[Chart]:
    if not results.runs:
        return []
    # A search opens with a run at fixed concurrency, which is on another scale than its trials.
    runs = [x for x in results.runs if x.arrivals != "concurrency"] or results.runs
    labels = [server.label for server in results.servers]
    found = []
    for name, title in LATENCIES.items():
        values = [(run, getattr(run, f"{name}_s").p95) for run in runs]
        limit = results.target.limits_s.get(name)
        found.append(_chart(f"{title}, p95", values, labels, seconds, limit))
    goodput = [(run, run.goodput_per_s) for run in runs]
    return [*found, _chart("Goodput: requests a second within the target", goodput, labels, number)]


def _chart(
    title: str,
    values: Sequence[tuple[Run, float | None]],
    labels: list[str],
    show: Callable[[float], str],
    limit: float | None = None,
) -> Chart:
    x_ticks = _ticks(max(run.load for run, _ in values))
    y_ticks = _ticks(max(limit or 0, *(value or 0 for _, value in values)))

    def x(load: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * load / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / y_ticks[-1], 1)

    groups = defaultdict[tuple[str, str], list[Point]](list)
    for run, value in values:
        points = groups[run.server, run.cache]
        if value is not None:
            points.append(Point(x(run.load), y(value), run.holds, f"{show(value)} at {run.load:g}"))
    curves = [
        Curve(
            f"{server}, {cache}",
            COLOURS[labels.index(server) % len(COLOURS)],
            DASHES.get(cache, "none"),
            sorted(points, key=lambda point: point.x),
        )
        for (server, cache), points in groups.items()
    ]
    return Chart(
        title,
        UNITS[values[0][0].arrivals],
        [(x(tick), number(tick)) for tick in x_ticks],
        [(y(tick), show(tick)) for tick in y_ticks],
        y(limit) if limit else None,
        curves,
    )


def _ticks(highest: float) -> list[float]:
    """Round values from zero to at least the highest."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * times for times in (1, 2, 5, 10, 20) if power * times * 5 >= highest)
    return [step * index for index in range(math.ceil(round(highest / step, 9)) + 1)]
