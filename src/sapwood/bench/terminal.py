"""Prints results and estimates."""

from collections.abc import Iterator
from typing import TextIO

from rich.box import SIMPLE_HEAD
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from sapwood.bench.cost import Estimate
from sapwood.bench.results import Results
from sapwood.bench.tables import Table, answer_tables, describe_target, dollars, number, run_tables
from sapwood.core.errors import printable

UNLIMITED_WIDTH = 400
GAP = 2
NUM_NAMING_COLUMNS = 3  # Server, cache and load.


def print_results(results: Results, file: TextIO) -> None:
    console = Console(file=file, width=None if file.isatty() else UNLIMITED_WIDTH)
    console.print(Text(printable(f"{results.workload}. {describe_target(results.target)}")))
    for table in (*run_tables(results), *answer_tables(results)):
        console.print(Text(f"\n{table.title}", "bold"), end="")
        for part in _drawn(table, console.width):
            console.print("", part, sep="\n")
    for warning in results.warnings:
        console.print(Text(f"\nWarning: {printable(warning)}", "yellow"), soft_wrap=True)


def _drawn(table: Table, width: int) -> Iterator[RichTable]:
    """Columns that do not fit go in another table below, so that no figure is broken."""
    columns = [[printable(row[index]) for row in table.rows] for index in range(len(table.columns))]
    widths = [
        max(map(cell_len, (*name.split(), *cells))) + GAP
        for name, cells in zip(table.columns, columns, strict=True)
    ]
    labels = list(range(table.num_labels))
    groups = [[*labels, table.num_labels]]
    for index in range(table.num_labels + 1, len(columns)):
        if sum(widths[i] for i in (*groups[-1], index)) > width + GAP:
            groups.append(labels[:NUM_NAMING_COLUMNS])
        groups[-1].append(index)
    for group in groups:
        drawn = RichTable(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        is_tight = sum(max(widths[i], len(table.columns[i]) + GAP) for i in group) > width + GAP
        for i in group:
            if i in labels:
                drawn.add_column(table.columns[i], overflow="fold")
            else:
                fixed = widths[i] - GAP if is_tight else None
                drawn.add_column(table.columns[i], justify="right", width=fixed)
        for row in zip(*(columns[i] for i in group), strict=True):
            drawn.add_row(*map(Text, row))
        yield drawn


def describe_estimate(estimate: Estimate) -> str:
    lines = [f"{name:28}{text}" for name, text in _facts(estimate)]
    return "\n".join([printable(estimate.name), *lines] if estimate.name else lines)


def _facts(estimate: Estimate) -> Iterator[tuple[str, str]]:
    if estimate.replicas is None:
        yield "Replicas", "unknown: no run held the target"
        return
    if estimate.goodput_per_s:
        yield "Goodput of a replica", f"{number(estimate.goodput_per_s)} requests a second"
    yield "Replicas", number(estimate.replicas)
    yield "A month", dollars(estimate.per_month)
    if estimate.per_1k_requests is not None:
        yield "Per 1,000 requests", dollars(estimate.per_1k_requests)
    if estimate.per_1k_tokens is not None:
        yield "Per 1,000 delivered tokens", dollars(estimate.per_1k_tokens)
    if (saving := estimate.saving_per_month) is None:
        return
    yield ("Saved a month" if saving >= 0 else "Added a month"), dollars(abs(saving))
    if saving <= 0:
        yield "Payback", "no payback: no replica's cost is saved"
    elif estimate.payback_months is not None:
        yield "Payback", f"{estimate.payback_months:,.2f} months"
