"""Opening model files, with errors that say what is wrong with them."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError, first_line
from sapwood.core.weight import Weight


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    _refuse_pointer(path, text[:64].encode())
    return text


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return value


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            raise LoadError(f"{path} is empty") from None
        _refuse_pointer(path, self.data[:64])

    def require(self, end: int, what: str) -> None:
        if end > len(self.data):
            raise LoadError(
                f"{self.path} is truncated or damaged: {what} would end at byte {end:,}, "
                f"and the file has {len(self.data):,}"
            )

    def weight(
        self, name: str, dtype: str, shape: tuple[int, ...], offset: int, num_bytes: int
    ) -> Weight:
        self.require(offset + num_bytes, f"tensor {name!r}")
        num_rows = math.prod(shape[:-1]) if num_bytes else 1
        data = np.frombuffer(self.data, np.uint8, num_bytes, offset)
        return Weight(name, dtype, shape, data.reshape(num_rows, -1), self.release)

    def release(self) -> None:
        self.data.madvise(mmap.MADV_DONTNEED)


def _refuse_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is only a Git LFS pointer: run `git lfs pull` to get the file")
