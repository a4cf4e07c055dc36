"""Adds a model to the Hugging Face cache, resuming what an earlier run left, or removes one.

The hub's client discards an unfinished file when its process ends. So each file is first brought
into the cache's blobs here, where the client then finds it and links it.
"""

import fcntl
import hashlib
import re
import shutil
from collections.abc import Callable
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple

from sapwood.core.errors import LoadError
from sapwood.weights import hub
from sapwood.weights.gguf import split_names
from sapwood.weights.stored import StoredModel, in_hub_cache

PART_SUFFIX = ".sapwood.incomplete"


class Progress(NamedTuple):
    """How much of one file is here."""

    file: str
    digest: str
    num_bytes: int
    total_bytes: int


def pull(
    name: str,
    report: Callable[[Progress], None],
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
) -> Path:
    """Downloads what is new of `owner/repo` or `owner/repo:TAG`. `report` may raise LoadError."""
    if not hub.HUB_NAME.fullmatch(name):
        raise LoadError(f"{name!r:.200} is not a hub id, such as OWNER/REPO or OWNER/REPO:Q4_K_M")
    repository = _ResumingRepository(name, revision, cache_dir, report)
    return repository.or_cached(lambda: repository.download(mmproj=True), uses_cache=False)


def remove(model: StoredModel, cache_dir: str | None) -> None:
    """Deletes every revision of a model, and its repository's folder if no other model is in it."""
    from huggingface_hub import scan_cache_dir

    root = hub.cache_root(cache_dir)
    folder = root / model.path.relative_to(root).parts[0]
    is_last = all(
        x.name == model.name for x in in_hub_cache(cache_dir) if x.path.is_relative_to(folder)
    )

    def name_of(path: Path) -> str:
        return "/".join(path.parts[path.parts.index(folder.name) + 3 :])  # After snapshots/COMMIT.

    def is_own(name: str) -> bool:
        if model.path.suffix == ".gguf":
            return name in split_names(name_of(model.path))
        return not name.endswith(".gguf")

    try:
        cache = scan_cache_dir(root)
        repositories = (x for x in cache.repos if x.repo_path.name == folder.name)
        files = (file for x in repositories for each in x.revisions for file in each.files)
        own = [file for file in files if is_last or is_own(name_of(file.file_path))]
        cache.delete_files(*own).execute()
        if is_last and folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise LoadError(f"cannot remove {model.name}: {error.strerror}") from None
    if any(x.path == model.path for x in in_hub_cache(cache_dir)):
        raise LoadError(f"cannot remove {model.name}: its folder in the cache is damaged")


class _ResumingRepository(hub.Repository):
    """A repository whose downloads report their progress, and go on from an earlier part."""

    def __init__(
        self, name: str, revision: str | None, cache: str | None, report: Callable[[Progress], None]
    ) -> None:
        super().__init__(name, revision, cache, weights=True)
        self._report = report

    def fetch_file(self, name: str) -> None:
        self._fetch_blob(name)
        super().fetch_file(name)

    def _fetch_blob(self, name: str) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo_id, name, revision=self.revision)
        found = get_hf_file_metadata(url)
        digest, size = found.etag or "", found.size or 0
        if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", digest) or not size:
            return  # Nothing would show that two parts are of one file: the client downloads it.
        blob = self.folder / "blobs" / digest

        def report(num_bytes: int) -> None:
            self._report(Progress(name, digest, num_bytes, size))

        if not blob.exists():
            blob.parent.mkdir(parents=True, exist_ok=True)
            with (part := blob.with_name(digest + PART_SUFFIX)).open("a+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise LoadError(f"another pull is downloading {name}") from None
                _append_rest(file, url, size, report)
                if not _is_intact(file, digest, size):
                    part.unlink()
                    raise LoadError(f"{name} does not match its checksum: pull it again")
                part.replace(blob)
        report(size)


def _append_rest(file: BufferedRandom, url: str, size: int, report: Callable[[int], None]) -> None:
    """Asks again after each broken connection, for as long as each one brings something."""
    from huggingface_hub import constants, get_session, utils

    while (start := file.tell()) < size:
        report(start)
        headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        headers |= utils.build_hf_headers()  # type: ignore[attr-defined]
        try:
            with get_session().stream(
                "GET",
                url,
                headers=headers,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                follow_redirects=True,
            ) as response:
                utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
                if response.status_code != 206:  # The server sends the whole file.
                    file.truncate(file.seek(0))
                for piece in response.iter_bytes():
                    file.write(piece)
                    if file.tell() >= size:
                        break
                    report(file.tell())
        except Exception as error:
            if not hub.is_network_error(error) or file.tell() <= start:
                raise
        if file.tell() <= start:
            raise LoadError("the hub sends less of a file than it says that there is")


def _is_intact(file: BufferedRandom, digest: str, size: int) -> bool:
    """A large file's digest is its SHA-256. A small one's is Git's, which mirrors may not keep."""
    if file.tell() != size:
        return False
    file.seek(0)
    return len(digest) != 64 or hashlib.file_digest(file, "sha256").hexdigest() == digest
