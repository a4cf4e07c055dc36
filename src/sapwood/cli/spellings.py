"""Restates the other engines' ways to write a launch line, so that argparse can read it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sapwood.core.errors import LoadError, first_line

CONFIG_VERSION = 1
SHORT_FLAGS = {
    **{"-q": "quantization", "-pp": "pipeline-parallel-size", "-sc": "speculative-config"},
    **{"-m": "model", "-hf": "model", "-c": "ctx-size", "-np": "parallel", "-a": "alias"},
    **{"-ngl": "n-gpu-layers", "-ctk": "cache-type-k", "-ctv": "cache-type-v", "-t": "threads"},
    **{"-b": "batch-size", "-ub": "ubatch-size", "-fa": "flash-attn", "-cb": "cont-batching"},
}
LISTS_OF_PAIRS = ("--lora-modules", "--lora-paths")


def plain_flags(words: Sequence[str]) -> list[str]:
    """With dashes for underscores, and one JSON object for the `--flag.key value` of each flag."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        word = f"--{SHORT_FLAGS[word]}" if word in SHORT_FLAGS else word
        if not word.startswith("--"):
            plain.append(word)
            continue
        name, equals, value = word.partition("=")
        flag, *keys = name.split(".")
        flag = flag.replace("_", "-")
        if keys:
            _put(objects.setdefault(flag, {}), keys, value if equals else next(rest, ""), name)
        else:
            plain.append(flag + equals + value)
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def config_flags(path: str) -> list[str]:
    """The flags that a YAML file stands for."""
    import yaml

    try:
        values = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise LoadError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Only the place, since the line may hold a key.
        mark = getattr(error, "problem_mark", None)
        problem = f"see line {mark.line + 1}" if mark else first_line(error)
        raise LoadError(f"--config {path} is not valid YAML: {problem}") from None
    if not isinstance(values, dict):
        raise LoadError(f"--config {path} must map flags to values")
    if (version := values.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise LoadError(f"--config {path} has version {version!r:.20}; expected {CONFIG_VERSION}")
    return plain_flags([word for key, value in values.items() for word in _words(key, value)])


def _words(key: object, value: object) -> Iterator[str]:
    flag = "--" + str(key).lstrip("-").replace("_", "-")
    if isinstance(value, dict) and flag in LISTS_OF_PAIRS:
        value = [f"{name}={path}" for name, path in value.items()]
    if value is False and flag == "--speculative-config":  # YAML reads off as false.
        value = "off"
    if isinstance(value, bool):
        yield flag if value else f"--no-{flag[2:]}"
    elif value is not None:
        for item in value if isinstance(value, list) else [value]:
            yield f"{flag}={json.dumps(item, default=str) if isinstance(item, dict) else item}"


def _put(target: Any, keys: Sequence[str], value: Any, name: str) -> None:
    with suppress(ValueError):
        value = json.loads(value)
    for key in keys[:-1]:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise LoadError(f"{name} is inside a value that is not an object")
    target[keys[-1]] = value
