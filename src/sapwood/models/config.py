"""Typed reading of a model's config."""

import math
from collections.abc import Mapping
from typing import Any

from sapwood.core.errors import LoadError


class Config:
    """Reads config.json's values with checks, and remembers the keys for the audit.

    A null counts as absent. A key with no default is required.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.read_keys: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= 1 << 24:
            raise self.invalid(key, f"an integer from {least} to {1 << 24}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        """None if the key is absent or 0."""
        return self.number(key) if self.get(key) else None

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        return value

    def layer_type(self, index: int, supported: tuple[str, ...]) -> str | None:
        """A layer's entry in `layer_types`, or None if the config has no such list."""
        if (kinds := self.get("layer_types")) is None:
            return None
        if not isinstance(kinds, list) or index >= len(kinds):
            raise LoadError("layer_types in the model's config must list every layer")
        if kinds[index] not in supported:
            raise LoadError(f"layer_types has {kinds[index]!r:.40}, which is not supported")
        return str(kinds[index])

    def invalid(self, key: str, wanted: str) -> LoadError:
        found = f"is {self.values[key]!r:.60}" if key in self.values else "is missing"
        return LoadError(f"{key} in the model's config {found}; expected {wanted}")
