"""The results as JSON, as CSV, and as a page that needs no other file."""

import csv
import io
import json
from collections.abc import Callable
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from sapwood.bench import charts, tables
from sapwood.bench.results import Percentiles, Results, Run
from sapwood.core.errors import printable


def as_json(results: Results) -> str:
    return json.dumps(results.model_dump(), indent=2) + "\n"


def as_csv(results: Results) -> str:
    rows = [_flat(run) for run in results.runs]
    text = io.StringIO()
    if rows:
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return text.getvalue()


def as_html(results: Results) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.render(
        results=results,
        target=tables.describe_target(results.target),
        answers=tables.answer_tables(results),
        details=tables.run_tables(results),
        charts=charts.charts(results),
        plot=charts,
    )


def _flat(run: Run) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, value in run:
        if isinstance(value, Percentiles):
            row |= {f"{name.removesuffix('_s')}_{rank}_s": x for rank, x in value}
        elif isinstance(value, dict):
            row[name] = _inert("; ".join(f"{reason} ({num})" for reason, num in value.items()))
        else:
            row[name] = _inert(value) if isinstance(value, str) else value
    return row


def _inert(text: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula."""
    return ("'" if text.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(text)


FORMATS: dict[str, Callable[[Results], str]] = {"json": as_json, "csv": as_csv, "html": as_html}
