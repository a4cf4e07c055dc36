"""Flags of vLLM, SGLang and llama-server that are not ours by another name.

Each is `restated` in our options, or is `unused` and draws a warning, or needs a `missing` feature
and is refused. In those tables, a name that ends in = takes a value, in ? may take one, and in +
takes several. A * stands for any text, so that one entry covers a family of flags from any release.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import Any

from sapwood.core.errors import LoadError, first_line
from sapwood.core.foreign_flags.missing import ASKS_NOTHING, MISSING
from sapwood.core.foreign_flags.restated import RESTATED, json_value, restate_together
from sapwood.core.foreign_flags.unused import UNUSED
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)

MARKS = "=?+"
_FEATURES = {entry: feature for feature, entries in MISSING.items() for entry in entries.split()}
_REASONS = {entry: reason for reason, entries in UNUSED.items() for entry in entries.split()}
# By name. Of the patterns that match a flag, the first decides, so a missing feature's come first.
ENTRIES = {entry.rstrip(MARKS): entry for entry in (*RESTATED, *_FEATURES, *_REASONS)}
_PATTERNS = [name for name in ENTRIES if "*" in name]


def find_entry(flag: str) -> str | None:
    """The entry for a flag, which must not be one of ours."""
    name = flag.removeprefix("--").replace("-", "_")
    matches = (ENTRIES[pattern] for pattern in _PATTERNS if fnmatchcase(name, pattern))
    return ENTRIES.get(name) or next(matches, None)


def shape(flag: str) -> str | None:
    """A flag's mark, which is empty for a switch. None if no entry has the flag."""
    if (entry := find_entry(flag)) is None:
        return None
    # A family may mix switches with other flags, and a switch must not take MODEL for its value.
    is_switch = "*" in entry and flag.startswith(("--enable-", "--disable-", "--use-", "--skip-"))
    return "" if is_switch else entry[len(entry.rstrip(MARKS)) :]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def restate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our options. A key of `given` is an option's name, or another engine's `--flag`."""
    ours = {name: value for name, value in given.items() if not name.startswith("--")}
    theirs = {flag: value for flag, value in given.items() if flag not in ours}
    _refuse_missing(theirs)
    for flag, value in sorted(theirs.items()):
        if (entry := find_entry(flag)) in _REASONS:
            typed = f"--no-{flag[2:]}" if value is False else flag
            logger.warning("%s has no effect: %s", typed, _REASONS[entry])
        elif entry in RESTATED:
            try:
                for name, meaning in RESTATED[entry](value).items():
                    _merge(ours, name, meaning)
            except (ValueError, TypeError, OSError) as error:
                raise LoadError(f"{flag} is not valid: {first_line(error)}") from None
    return restate_together(ours, theirs)


def _refuse_missing(theirs: Mapping[str, Any]) -> None:
    """Names each missing feature once, by the first flag that asks for it."""
    problems: dict[str, str] = {}
    for flag, value in theirs.items():
        entry = find_entry(flag) or ""
        if (feature := _FEATURES.get(entry)) and not _asks_nothing(entry, str(value)):
            problems.setdefault(feature, f"{flag} is not supported: {feature}")
    if problems:
        raise LoadError(". ".join(problems.values()))


def _asks_nothing(entry: str, text: str) -> bool:
    neutral = ("", "None", "False", "false", *ASKS_NOTHING.get(entry, "").split())
    return re.sub(r"(?<=\d)\.0*$", "", text) in neutral


def _merge(ours: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(value, dict):
        ours[name] = _laid_over(json_value(ours.get(name) or {}), value)
    elif isinstance(value, list):
        ours[name] = [*ours.get(name, ()), *value]
    elif ours.setdefault(name, value) != value:
        raise ValueError(f"it contradicts {as_flag(name)}")


def _laid_over(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**under, **over}
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            merged[key] = _laid_over(under[key], value)
    return merged


def engine_options(model: str, given: Mapping[str, Any]) -> EngineOptions:
    """Reads the engine's options from keywords, in any engine's spelling."""
    names = {}
    for item in (x for x in fields(EngineOptions) if "option" in x.metadata):
        for alias in (item.name, *item.metadata["option"].aliases):
            names[alias.replace("-", "_")] = item.name
    given = restate(
        {names.get(k) or (as_flag(k) if find_entry(k) else k): v for k, v in given.items()}
    )
    given.pop("disable_log_stats", None)  # Only a server logs them.
    if unknown := given.keys() - names.keys():
        raise LoadError(f"there is no option {min(unknown)!r}")
    return EngineOptions(model, **given)
