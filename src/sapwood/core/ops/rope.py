"""Rotary position embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.core.graph import Columns, Columnwise, Node, Recorder, are_whole_heads


@dataclass(frozen=True)
class Rope:
    """Pairs dimension i of each head with dimension i + half, and rotates them by position."""

    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0  # Scales the pairs whose frequency is not 0.
    # For each pair, which of a token's three `Chunk.rope_positions` turns it. With none, its place
    # in the sequence does. The axes agree until an image, so its digest covers this field, and the
    # fingerprint does not.
    axes: tuple[int, ...] = field(default=(), repr=False)


@dataclass(eq=False)
class Rotate(Columnwise):
    """The result of `Ops.rope`."""

    rope: Rope

    def input_columns(self, columns: Columns) -> Sequence[Columns] | None:
        head_dim = 2 * len(self.rope.inverse_frequencies)
        return [columns] if are_whole_heads(columns, head_dim) else None


class RopeOps(Recorder):
    def rope(self, x: Node, rope: Rope) -> Node:
        """Rotates each head of `x` by its token's position."""
        return self._record(Rotate((x,), x.width, rope))
