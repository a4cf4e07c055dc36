"""Maps safetensors files."""

import json
import math
from pathlib import Path

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.weights import pytorch
from sapwood.weights.files import MappedFile, read_json

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000
ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I8": 1, "F8_E4M3": 1}


def shard_names(folder: Path) -> list[str]:
    """The files that a checkpoint's weights are in, whether or not they exist."""
    index = folder / INDEX_NAME
    if (folder / pytorch.NAME).exists() and not any(folder.glob("model.safetensors*")):
        return [pytorch.NAME]
    if not index.exists() or (folder / SINGLE_NAME).exists():
        return [SINGLE_NAME]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in weight_map.values()
    ):
        raise LoadError(f"{index} must have a weight_map that names files beside it")
    return sorted(set(weight_map.values()))


def read_folder(folder: Path) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name in shard_names(folder):
        if not (folder / name).exists():
            raise LoadError(f"{folder} lacks {name} (weights are read from safetensors or GGUF)")
        weights |= (pytorch.read_file if name == pytorch.NAME else read_file)(folder / name)
    return weights


def read_file(path: Path) -> dict[str, Weight]:
    file = MappedFile(path)
    start = 8 + int.from_bytes(file.data[:8], "little")
    file.require(start, "its header")
    weights = {}
    try:
        if start > MAX_HEADER_BYTES:
            raise ValueError
        for name, entry in json.loads(file.data[8:start]).items():
            if name == "__metadata__":
                continue
            dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (*shape, begin, end - begin)):
                raise ValueError
            if dtype in ELEMENT_BYTES and end - begin != math.prod(shape) * ELEMENT_BYTES[dtype]:
                raise LoadError(f"{path} is damaged: the size of {name!r} does not fit its shape")
            weights[name] = file.weight(name, dtype, shape, start + begin, end - begin)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise LoadError(f"{path} is not a safetensors file, or its header is damaged") from None
    return weights
