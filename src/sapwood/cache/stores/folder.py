"""Pages as files: ROOT/v1/ab/abcd…, with the stamp as the time of modification.

There is no index to damage and no lock, so any number of servers can share a folder.
"""

import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sapwood.cache.records import VERSION

# A server sees the others' files only when it surveys the folder, which it does when its own could
# have filled the room that the last survey left, and at least once for each such share.
HEADROOM = 0.1
ABANDONED_S = 600  # A temporary file as old as this was left by a server that was killed.


class FolderStore:
    """A `Store` with a file for each record."""

    def __init__(self, root: Path, max_bytes: int, record_bytes: int) -> None:
        self._root = root / f"v{VERSION}"
        self._max_bytes, self._record_bytes = max_bytes, record_bytes
        self._room = 0.0  # The bytes that may be written before the next survey.
        root.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        status = self._root.stat()
        if status.st_uid != os.geteuid():
            raise OSError(f"{self._root} belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)

    def count_leading(self, keys: Sequence[bytes]) -> int:
        return next((i for i, key in enumerate(keys) if not self._path(key).is_file()), len(keys))

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._path(key).is_file() for key in keys]

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._read(key) for key in keys]

    def put(self, key: bytes, record: bytes, stamp: float) -> None:
        """Atomic, but not synced: what a power cut tears fails its checksum."""
        if len(record) > self._room:
            self._make_room(len(record))
        self._room -= len(record)
        path = self._path(key)
        self._root.mkdir(0o700, parents=True, exist_ok=True)  # It may be removed at any time.
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(record)
            Path(draft).replace(path)
        except OSError:
            Path(draft).unlink(missing_ok=True)
            raise
        self.touch(key, stamp)

    def touch(self, key: bytes, stamp: float) -> bool:
        try:
            os.utime(self._path(key), (stamp, stamp))
        except FileNotFoundError:
            return False
        return True

    def _path(self, key: bytes) -> Path:
        return self._root / key[:1].hex() / key.hex()

    def _read(self, key: bytes) -> bytes | None:
        try:
            with self._path(key).open("rb", buffering=0) as file:
                return file.read(self._record_bytes + 1)  # No more, whatever has been put there.
        except FileNotFoundError:
            return None

    def _make_room(self, num_bytes: int) -> None:
        files = sorted(self._survey(), reverse=True)
        total = sum(size for _, size, _ in files)
        headroom = max(num_bytes, HEADROOM * self._max_bytes)
        while files and total > self._max_bytes - headroom:
            _, size, path = files.pop()
            Path(path).unlink(missing_ok=True)
            total -= size
        self._room = headroom

    def _survey(self) -> Iterator[tuple[float, int, str]]:
        """(stamp, size, path) of each record. Any file that is not ours is left alone."""
        for folder in self._root.glob("[0-9a-f][0-9a-f]/"):
            with os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        if not stat.S_ISREG(status.st_mode):
                            continue
                        if re.fullmatch("[0-9a-f]{64}", entry.name):
                            yield status.st_mtime, status.st_size, entry.path
                        elif (
                            entry.name.startswith("draft-")
                            and time.time() - status.st_mtime > ABANDONED_S
                        ):
                            Path(entry).unlink()
