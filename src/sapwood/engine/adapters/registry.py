"""The adapters that requests may name. For any thread."""

import logging
import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from sapwood.core.errors import LoadError, NotFoundError, RequestError
from sapwood.core.options import EngineOptions
from sapwood.models.lora_mapper import LoraMapper, changes_vision
from sapwood.weights.hub import locate
from sapwood.weights.lora import LoraPair

logger = logging.getLogger(__name__)

MAX_NAME_CHARS = 256


@dataclass(frozen=True, eq=False)
class Adapter:
    """A registered LoRA adapter. A request keeps its own, whatever becomes of the name."""

    name: str
    source: str  # The path or the hub name, as it was given.
    path: Path
    rank: int
    is_confined: bool  # Whether it must lie in --lora-dir, as those that clients load must.
    version: int = 0  # A `LoRARequest`'s id.
    is_text_only: bool = False  # It changes the vision tower too, which is never adapted.


class LoraRegistry:
    """The adapters by name, with the checks on where they may be read from."""

    def __init__(self, mapper: LoraMapper, options: EngineOptions) -> None:
        self.mapper, self.max_rank = mapper, options.max_lora_rank
        self._cache_dir, folder = options.download_dir, options.lora_dir
        self.folder = None if folder is None else Path(folder).expanduser().resolve()
        if self.folder and not self.folder.is_dir():
            raise LoadError(f"--lora-dir {folder} is not a folder")
        self._adapters: dict[str, Adapter] = {}
        self._lock = threading.Lock()

    def all(self) -> list[Adapter]:
        with self._lock:
            return list(self._adapters.values())

    def get(self, name: str) -> Adapter | None:
        return self._adapters.get(name)

    def add(self, name: str, source: str, version: int = 0) -> Adapter:
        """Registers an adapter from anywhere, the hub included. Only the process's owner may."""
        try:
            adapter = self._describe(name, source, locate(source, cache_dir=self._cache_dir), False)
        except LoadError as error:
            raise LoadError(f"cannot use the adapter {name!r:.80}: {error}") from None
        return self._keep(replace(adapter, version=version), replaces=True)

    def find_or_add(self, name: str, source: str, version: int) -> Adapter:
        """As `add`, unless that name has that source and version, or no source is given."""
        known = self.get(name)
        if known and (not source or (known.source, known.version) == (source, version)):
            return known
        try:
            if not source:
                raise LoadError(f"the adapter {name!r:.80} needs a lora_path")
            return self.add(name, source, version)
        except LoadError as error:
            raise RequestError(str(error), "lora_request") from None

    def add_for_client(self, name: str, source: str, *, replaces: bool) -> Adapter:
        """Registers an adapter that a client names, which must be below --lora-dir."""
        try:
            assert self.folder is not None
            adapter = self._describe(name, source, self.folder / source, True)
        except LoadError as error:
            raise RequestError(f"cannot use the adapter: {error}", "lora_path") from None
        return self._keep(adapter, replaces=replaces)

    def remove(self, name: str) -> None:
        with self._lock:
            if self._adapters.pop(name, None) is None:
                raise NotFoundError(f"There is no adapter {name!r:.200}.", "lora_name")

    def read(self, path: Path, is_confined: bool) -> dict[str, LoraPair]:
        """An adapter's matrices, checked at each reading, since its files can change."""
        if is_confined:
            self._confine(path)
        pairs = self.mapper.read(path)
        if self.max_rank and (rank := _rank(pairs)) > self.max_rank:
            raise LoadError(f"its rank is {rank}, and --max-lora-rank is {self.max_rank}")
        return pairs

    def _confine(self, path: Path) -> None:
        assert self.folder is not None
        try:
            files = [path, *(path.glob("adapter_*") if path.is_dir() else ())]
            is_inside = all(
                Path(os.path.realpath(x, strict=True)).is_relative_to(self.folder) for x in files
            )
        except (OSError, ValueError):
            is_inside = False
        if not is_inside:  # The same words either way, so that nothing outside can be probed.
            raise LoadError("there is nothing at that path below --lora-dir")

    def _describe(self, name: str, source: str, path: Path, is_confined: bool) -> Adapter:
        if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
            raise LoadError(f"its name must be 1 to {MAX_NAME_CHARS} printable characters")
        pairs = self.read(path, is_confined)
        if is_text_only := changes_vision(pairs):
            logger.warning("adapter %r changes the vision tower, so it will refuse images", name)
        return Adapter(name, source, path, _rank(pairs), is_confined, is_text_only=is_text_only)

    def _keep(self, adapter: Adapter, *, replaces: bool) -> Adapter:
        with self._lock:
            if adapter.name in self._adapters and not replaces:
                raise RequestError(f"The adapter {adapter.name!r} is already loaded.", "lora_name")
            self._adapters[adapter.name] = adapter
        return adapter


def _rank(pairs: dict[str, LoraPair]) -> int:
    return max(pair.a.shape[0] for pair in pairs.values())
