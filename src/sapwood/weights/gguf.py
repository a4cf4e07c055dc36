"""Maps GGUF files. The `gguf` package's own reader takes many seconds on a large vocabulary."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.weights.files import MappedFile, ModelFile

MAGIC = b"GGUF"
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
F8_E4M3 = 43  # A tensor type that the `gguf` package 0.19 does not have.
MAX_ITEMS = 1 << 22  # Far more than any vocabulary, and few enough to refuse a bad count quickly.
MAX_STRING_BYTES = 1 << 26


@dataclass
class GgufFile:
    """A GGUF file's metadata and tensors, or those of all the parts of a split one."""

    metadata: dict[str, Any]
    weights: dict[str, Weight]
    path: Path | None = None  # As it was named. None for a file that is still on the hub.


def is_gguf(path: Path) -> bool:
    if path.suffix == ".gguf" or not path.is_file():
        return path.is_file()
    return MappedFile(path).data[:4] == MAGIC


def split_names(name: str) -> list[str]:
    """All the parts of a split model, given the name of any one."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", name)
    if not match:
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}.gguf" for i in range(int(match[2]))]


def read_gguf(path: Path) -> GgufFile:
    parts = [parse_gguf(MappedFile(path.with_name(name))) for name in split_names(path.name)]
    return replace(join_parts(parts, path), path=path)


def parse_gguf(file: ModelFile) -> GgufFile:
    return _Parser(file).parse()


def join_parts(parts: Sequence[GgufFile], path: Path) -> GgufFile:
    if (expected := parts[0].metadata.get("split.count") or 1) != len(parts):
        raise LoadError(
            f"{path} is one of {expected!r:.20} parts: keep their NAME-00001-of-N names"
        )
    return GgufFile(parts[0].metadata, {k: v for part in parts for k, v in part.weights.items()})


class _Parser:
    """Reads the header of one GGUF file, with `at` as its position."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.at = len(MAGIC)

    def parse(self) -> GgufFile:
        if self.file.data[:4] != MAGIC:
            raise LoadError(f"{self.file.path} is not a GGUF file")
        if (version := self.scalar("I")) not in (2, 3):
            raise self.damaged(f"its version is {version}, and only 2 and 3 are read")
        num_tensors, num_keys = self.count(), self.count()
        metadata = {self.string(): self.value(self.scalar("I")) for _ in range(num_keys)}
        entries = [self.tensor_entry() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged("general.alignment is not a positive integer")
        start = -(-self.at // alignment) * alignment
        weights = {
            name: self.file.weight(name, dtype, shape, start + offset, num_bytes)
            for name, dtype, shape, offset, num_bytes in entries
        }
        return GgufFile(metadata, weights)

    def tensor_entry(self) -> tuple[str, str, tuple[int, ...], int, int]:
        from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

        name, rank = self.string(), self.scalar("I")
        if not 1 <= rank <= 4:
            raise self.damaged(f"tensor {name!r:.80} has {rank} dimensions")
        shape = self.scalars("Q", rank)[::-1]
        type_id, offset = self.scalar("I"), self.scalar("Q")
        if type_id == F8_E4M3:
            return name, "F8_E4M3", shape, offset, math.prod(shape)
        if type_id not in GGML_QUANT_SIZES:
            raise LoadError(f"tensor {name!r:.80} has the unknown type {type_id}")
        dtype = GGMLQuantizationType(type_id)
        block, block_bytes = GGML_QUANT_SIZES[dtype]
        if shape[-1] % block:
            raise self.damaged(f"the rows of {name!r:.80} are not whole {dtype.name} blocks")
        return name, dtype.name, shape, offset, math.prod(shape) // block * block_bytes

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.scalar(self.code(kind))
        kind, count = self.scalar("I"), self.count()
        if kind == STRING:
            return self.strings(count)
        return list(self.scalars(self.code(kind), count))

    def code(self, kind: int) -> str:
        if kind not in SCALARS:
            raise self.damaged(f"its metadata holds a value of type {kind}")
        return SCALARS[kind]

    def count(self) -> int:
        count: int = self.scalar("Q")
        if count > MAX_ITEMS:
            raise self.damaged(f"its header claims a list of {count:,} items")
        return count

    def string(self) -> str:
        length = int.from_bytes(self.take(8), "little")
        if length > MAX_STRING_BYTES:
            raise self.damaged(f"its header claims a string of {length:,} bytes")
        return self.take(length).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """As `string`, with fewer calls for each: a vocabulary has hundreds of thousands."""
        found: list[str] = []
        read_length = struct.Struct("<Q").unpack_from
        while len(found) < count:
            found.append(self.string())  # This refuses a bad one, or brings more of a remote file.
            data, at = self.file.data, self.at
            last = min(len(data) - 8, at + MAX_STRING_BYTES)
            for _ in range(count - len(found) if at <= last else 0):
                if (end := at + 8 + read_length(data, at)[0]) > last:
                    break
                found.append(data[at + 8 : end].decode("utf-8", "replace"))
                at = end
            self.at = at
        return found

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(struct.calcsize(code) * count))

    def take(self, num_bytes: int) -> bytes:
        start, self.at = self.at, self.at + num_bytes
        self.file.require(self.at, "its header")
        return self.file.data[start : self.at]

    def damaged(self, problem: str) -> LoadError:
        return LoadError(f"{self.file.path} cannot be read as GGUF: {problem}")
