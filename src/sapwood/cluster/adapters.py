"""Keeps the adapters that clients load and unload the same on every replica, later ones too."""

import json
import logging
import threading
from contextlib import suppress
from typing import Protocol

from sapwood.core.errors import NotFoundError, RequestError
from sapwood.engine.adapters.registry import LoraRegistry

logger = logging.getLogger(__name__)


class SharedSet(Protocol):
    """Strings that outlive any replica and any ingress."""

    def copy(self) -> set[str]: ...
    def add(self, entry: str, /) -> None: ...
    def discard(self, entry: str, /) -> None: ...


class AdapterSync:
    """Follows a shared set of changes: each adapter's name, and its path or None if unloaded."""

    def __init__(self, registry: LoraRegistry, changes: SharedSet) -> None:
        self._registry, self._changes = registry, changes
        self._applied: dict[str, str] = {}
        self.lacking: set[str] = set()  # Those that the others have, and this replica cannot load.
        self._lock = threading.Lock()

    def record(self, time_ns: int, name: str, source: str | None) -> None:
        """Every replica records the same entry. Of those for one name, the latest counts."""
        self._changes.add(json.dumps([time_ns, name, source]))
        self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            seen = set()
            for entry in sorted(self._changes.copy(), reverse=True):
                _, name, source = json.loads(entry)
                if name in seen:
                    self._changes.discard(entry)
                elif self._applied.get(name) != entry:
                    self._apply(name, source)
                    self._applied[name] = entry
                seen.add(name)

    def _apply(self, name: str, source: str | None) -> None:
        self.lacking.discard(name)
        if source is not None:
            try:
                self._registry.add_for_client(name, source, replaces=True)
                return
            except RequestError as error:
                logger.error("cannot load the adapter %r: %s", name, error)
                self.lacking.add(name)
        with suppress(NotFoundError):
            self._registry.remove(name)
