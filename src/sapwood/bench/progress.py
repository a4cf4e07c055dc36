"""Shows a run's progress on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sapwood.bench.client import Outcome
from sapwood.core.errors import printable


@contextmanager
def progress(title: str, num_requests: int) -> Iterator[Callable[[Outcome], None]]:
    """Shows a live bar on a terminal, and elsewhere one line at the end."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[errors]} errors"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task, num_errors = bar.add_task(printable(title), total=num_requests, errors=0), 0

    def advance(outcome: Outcome) -> None:
        nonlocal num_errors
        num_errors += bool(outcome.failure)
        bar.update(task, advance=1, errors=num_errors)

    with bar:
        yield advance
