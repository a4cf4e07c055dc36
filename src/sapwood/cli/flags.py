"""Makes command-line flags from the options that `core` declares."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar

from sapwood.core import foreign_flags as foreign
from sapwood.core.options import Option, Options

T = TypeVar("T", bound=Options)
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_flags(parser: argparse.ArgumentParser, options: type[Options], title: str) -> None:
    """Adds a flag for each option. A flag that is not given leaves no attribute."""
    group = parser.add_argument_group(title)
    for item in fields(options):
        spec: Option | None = item.metadata.get("option")
        if spec is None:
            continue
        names = [f"--{name}" for name in (item.name.replace("_", "-"), *spec.aliases)]
        names += [f"-{name}" for name in spec.aliases if len(name) == 2]
        metavar = "|".join(spec.choices) if spec.choices else item.name.split("_")[-1].upper()
        shape = {"metavar": metavar, **(SEVERAL if spec.many else {})}
        shape = SWITCH if isinstance(item.default, bool) else shape
        text = spec.help + ("" if item.default is None else f" (default: {item.default})")
        group.add_argument(*names, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape)


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name, mark in foreign.SHAPES.items():
        shape = {"": SWITCH, "=": {}, "?": {"nargs": "?"}, "+": SEVERAL}[mark]
        shape = {"action": "store_true"} if name.startswith("no_") else shape
        parser.add_argument("--" + name.replace("_", "-"), **shape, **hidden)


def switches(*groups: type[Options]) -> set[str]:
    """The flags, foreign ones too, that take no value."""
    names = [name for name, mark in foreign.SHAPES.items() if not mark]
    for item in (item for group in groups for item in fields(group)):
        if isinstance(item.default, bool):
            names += [item.name, *item.metadata["option"].aliases]
    return {"--" + name.replace("_", "-") for name in names}


def read_flags(arguments: argparse.Namespace, options: type[T]) -> T:
    given = vars(arguments)
    return options(**{x.name: given[x.name] for x in fields(options) if x.name in given})
