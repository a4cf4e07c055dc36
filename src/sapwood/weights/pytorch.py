"""Maps a file that `torch.save` wrote, as EAGLE heads and some embedders are published.

Its index is a pickle, which may name only the few builders of tensors here, and so runs no code.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from sapwood.core.errors import LoadError, first_line
from sapwood.core.weight import Weight
from sapwood.weights.files import MappedFile

NAME = "pytorch_model.bin"
MAX_INDEX_BYTES = 16 << 20
STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "BoolStorage": ("BOOL", 1),
}


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles the file's index, giving each tensor as (storage, offset, shape, strides)."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: arguments[:4]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        raise ValueError(f"it names {module}.{name}")

    def persistent_load(self, reference: Any) -> Any:
        return reference[1:3]


def read_file(path: Path) -> dict[str, Weight]:
    file, weights = MappedFile(path), {}
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {x.filename.partition("/")[2]: x for x in archive.infolist()}
            if entries["data.pkl"].file_size > MAX_INDEX_BYTES:
                raise ValueError("its index is too large")
            tensors = _IndexUnpickler(io.BytesIO(archive.read(entries["data.pkl"]))).load()
        for name, (((dtype, size), key), offset, shape, strides) in tensors.items():
            entry, count = entries[f"data/{key}"], math.prod(shape)
            in_order = all(
                shape[i] == 1 or step == math.prod(shape[i + 1 :]) for i, step in enumerate(strides)
            )
            is_inside = min((offset, *shape)) >= 0 and (offset + count) * size <= entry.file_size
            if entry.compress_type != zipfile.ZIP_STORED or not (in_order and is_inside):
                raise ValueError(f"{name!r:.80} is not stored as plain rows")
            lengths = struct.unpack_from("<HH", file.data, entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(lengths) + offset * size
            weights[str(name)] = file.weight(str(name), dtype, tuple(shape), start, count * size)
    except LoadError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise LoadError(f"{path} is not a plain file of tensors: {first_line(error)}") from None
    return weights
