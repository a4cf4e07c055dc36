"""Cuts the stacked experts of a safetensors checkpoint into a tensor for each projection."""

import re
from collections.abc import Iterator
from dataclasses import replace

from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight
from sapwood.weights.checkpoint import unique

MAX_EXPERTS = 4096
# [expert, row, column]. In FP8 checkpoints the scales of the blocks are stacked in the same way.
STACKED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?(_scale_inv)?")


def unstack_experts(weights: dict[str, Weight]) -> dict[str, Weight]:
    """Gives `experts.N.gate_proj.weight` and its like, as older checkpoints store experts."""
    return unique(part for name, weight in weights.items() for part in _parts(name, weight))


def _parts(name: str, weight: Weight) -> Iterator[tuple[str, Weight]]:
    if not (match := STACKED.fullmatch(name)) or len(weight.shape) != 3 or not weight.data.size:
        yield name, weight
        return
    prefix, projection, suffix = match.groups("")
    count, rows, columns = weight.shape
    if count > MAX_EXPERTS:
        raise LoadError(f"tensor {name!r:.80} holds {count:,} experts")
    names = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    matrix = replace(weight, shape=(count * rows, columns))
    for index, part in enumerate(matrix.split(*[rows // len(names)] * (count * len(names)))):
        expert, place = divmod(index, len(names))
        yield f"{prefix}.{expert}.{names[place]}.weight{suffix}", part
