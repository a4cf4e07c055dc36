"""Finds the models that are in the Hugging Face cache or in a folder, by file names alone."""

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from sapwood.core.errors import LoadError, first_line, printable
from sapwood.weights import hub
from sapwood.weights.gguf import split_names

logger = logging.getLogger(__name__)

MAX_DEPTH = 3  # Enough for OWNER/REPOSITORY/QUANTIZATION/FILE.
SPLIT_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
TAG = re.compile(r"(?<=[-.])((?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|[MN][XV]FP4)\w*)$", re.I)


@dataclass(frozen=True)
class StoredModel:
    """A model's files on this machine, and any settings that their store keeps beside them."""

    name: str
    path: Path  # A GGUF file or a folder.
    origin: Literal["hub", "folder", "ollama", "config"]
    aliases: tuple[str, ...] = ()
    mmproj: str | None = None
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""  # For a chat that has no system message of its own.
    messages: Sequence[Mapping[str, Any]] = ()  # These come before every chat's.
    license: str = ""
    digest: str = ""
    unused: tuple[str, ...] = ()  # What the store holds that has no effect here.
    problem: str | None = None  # Why it cannot be loaded, if that is known already.


def in_hub_cache(cache_dir: str | None) -> Iterator[StoredModel]:
    """Whole downloads only. A name comes again for each older revision that is still there."""
    for repository in sorted(hub.cache_root(cache_dir).glob("models--*")):
        repo_id = repository.name.removeprefix("models--").replace("--", "/")
        with skipping(repository):
            for folder in _snapshots(repository):
                names = hub.names_in(folder)
                if is_whole := _has_model(names) and hub.is_whole(folder):
                    yield StoredModel(repo_id, folder, "hub")
                yield from _tagged(repo_id, folder, names, "hub", takes_name=not is_whole)


def in_folder(root: Path, folder: Path | None = None) -> Iterator[StoredModel]:
    """A file at the top is called by its stem, and the rest by their folder's path from there."""
    folder = folder or root
    parts = folder.relative_to(root).parts
    with skipping(folder):
        names = sorted(x.name for x in folder.iterdir() if not x.name.startswith("."))
        name = "/".join(parts) or root.resolve().name
        if is_model := _has_model(names):
            yield StoredModel(name, folder, "folder")
        if parts:
            yield from _tagged(name, folder, names, "folder", takes_name=not is_model)
        else:
            for file in _whole_ggufs(folder, names):
                yield StoredModel(SPLIT_SUFFIX.sub("", file), folder / file, "folder", (file,))
        for child in names if len(parts) < MAX_DEPTH and not is_model else ():
            with skipping(folder / child):
                if (folder / child).is_dir():
                    yield from in_folder(root, folder / child)


@contextmanager
def skipping(path: Path) -> Iterator[None]:
    """One unreadable or damaged model must not hide the others."""
    try:
        yield
    except (OSError, ValueError, LoadError) as error:
        _warn_once(f"leaving out {path}: {first_line(error)}")


@functools.lru_cache(1024)
def _warn_once(message: str) -> None:
    logger.warning("%s", printable(message))


def _snapshots(repository: Path) -> list[Path]:
    """The main branch's first, and then the newest."""
    ref = repository / "refs/main"
    main = ref.read_text().strip() if ref.is_file() else None
    folders = (x for x in repository.glob("snapshots/*") if x.is_dir())
    return sorted(folders, key=lambda x: (x.name != main, -x.stat().st_mtime))


def _has_model(names: Sequence[str]) -> bool:
    return "config.json" in names and hub.has_weights(names) and hub.ADAPTER_CONFIG not in names


def _whole_ggufs(folder: Path, names: Sequence[str]) -> list[str]:
    """The first part of each GGUF model that has all of its parts."""
    parts = ((name, split_names(name)) for name in hub.gguf_models(names))
    return [x for x, own in parts if x == own[0] and all((folder / y).is_file() for y in own)]


def _tagged(
    name: str,
    folder: Path,
    names: Sequence[str],
    origin: Literal["hub", "folder"],
    *,
    takes_name: bool,
) -> Iterator[StoredModel]:
    """Each GGUF model as NAME:TAG. If it `takes_name`, the usual choice is plain NAME too."""
    files = _whole_ggufs(folder, names)
    usual = hub.choose_gguf(name, files, None) if takes_name else None
    for file in files:
        stem = SPLIT_SUFFIX.sub("", PurePosixPath(file).name)
        tag = match[1] if (match := TAG.search(stem)) else stem
        tag = tag if hub.with_tag(files, tag) == file else stem  # Two may share a quantisation.
        aliases = (f"{name}:{stem}", *[name] * (file == usual))
        yield StoredModel(f"{name}:{tag}", folder / file, origin, aliases)
