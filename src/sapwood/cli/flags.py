"""Makes command-line flags from the options that `core.options` declares."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar

from sapwood.core.options import Option, Options

T = TypeVar("T", bound=Options)


def add_flags(parser: argparse.ArgumentParser, options: type[Options], title: str) -> None:
    group = parser.add_argument_group(title)
    for item in fields(options):
        spec: Option | None = item.metadata.get("option")
        if spec is None:
            continue
        names = [f"--{name}" for name in (item.name.replace("_", "-"), *spec.aliases)]
        names += [f"-{name}" for name in spec.aliases if len(name) == 2]
        shape: dict[str, Any]
        if isinstance(item.default, bool):
            shape = {"action": argparse.BooleanOptionalAction}
        else:
            metavar = "|".join(spec.choices) if spec.choices else item.name.split("_")[-1].upper()
            shape = {"metavar": metavar, "nargs": "+" if spec.many else None}
        default = "" if item.default is None else " (default: %(default)s)"
        group.add_argument(*names, default=item.default, help=spec.help + default, **shape)


def read_flags(arguments: argparse.Namespace, options: type[T]) -> T:
    return options(**{item.name: getattr(arguments, item.name) for item in fields(options)})
