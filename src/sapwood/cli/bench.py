"""`sapwood bench`."""

import argparse
import os
import sys
from pathlib import Path

from sapwood.bench.options import BenchOptions
from sapwood.cli.flags import add_flags, read_flags
from sapwood.core.errors import LoadError

SUMMARY = "measure OpenAI-compatible servers against a latency target"
OUTPUTS = {"json": "the results as JSON", "csv": "a row for each run", "html": "a report"}
STDOUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urls", metavar="URL", nargs="+", help="such as http://127.0.0.1:8000")
    add_flags(parser, BenchOptions, "bench")
    group = parser.add_argument_group("output, to FILE or else to standard output")
    for name, text in OUTPUTS.items():
        group.add_argument(f"--{name}", metavar="FILE", nargs="?", const=STDOUT, help=text)


def run(arguments: argparse.Namespace) -> None:
    from sapwood.bench.formats import FORMATS
    from sapwood.bench.runner import Bench
    from sapwood.bench.terminal import print_results

    options = read_flags(arguments, BenchOptions)
    paths = {name: path for name in OUTPUTS if (path := getattr(arguments, name))}
    _check_paths(list(paths.values()), options.trace)
    results = Bench(options).run()
    if results.runs:  # With no runs, keep any earlier result that the files hold.
        print_results(results, sys.stderr if STDOUT in paths.values() else sys.stdout)
        errors = [_write(path, FORMATS[name](results)) for name, path in paths.items()]
        if any(errors):
            raise LoadError("; ".join(filter(None, errors)))
    if results.interrupted:
        raise KeyboardInterrupt
    if not any(run.completed for run in results.runs):
        raise LoadError(f"every request failed: {next(iter(results.runs[0].failures))}")


def _check_paths(paths: list[str], trace: str | None) -> None:
    """Checks the output paths before the runs, which may take hours."""
    files = [Path(path).resolve() for path in (*paths, trace) if path]
    if len(set(files)) < len(files):
        raise LoadError("--json, --csv, --html and --trace each need a file of their own")
    for path in (Path(path) for path in paths if path != STDOUT):
        if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/", os.W_OK):
            raise LoadError(f"cannot write {path}: it must be a file in a writable folder")


def _write(path: str, text: str) -> str | None:
    try:
        if path == STDOUT:
            print(text, end="", flush=True)
        else:
            Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None
