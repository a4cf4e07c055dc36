"""`sapwood cost`."""

import argparse
import json
from dataclasses import asdict

from sapwood.bench.options import CostOptions
from sapwood.cli.flags import add_flags, read_flags

SUMMARY = "price a deployment, and say when a move to it pays back"
VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, CostOptions, "cost")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> None:
    from sapwood.bench.cost import estimates
    from sapwood.bench.terminal import describe_estimate

    found = estimates(read_flags(arguments, CostOptions))
    if arguments.json:
        print(json.dumps({"version": VERSION, "estimates": list(map(asdict, found))}, indent=2))
    else:
        print("\n\n".join(map(describe_estimate, found)))
