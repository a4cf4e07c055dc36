"""Embeddings of hashed n-grams of tokens."""

from dataclasses import dataclass
from typing import cast

from sapwood.core.graph import Node
from sapwood.core.ops.sparse import CachedRows, SparseOps
from sapwood.core.weight import Weight

NUM_DIGITS = 3  # Of a token's id, in base 256.


@dataclass(frozen=True)
class NgramSpec:
    """The heads are divided equally between 2-grams, 3-grams and so on, in that order."""

    table: tuple[Weight, ...]  # Consecutive parts of its rows.
    multipliers: tuple[int, ...]  # For a token's id, the id before it, and so on.
    head_offsets: tuple[int, ...]  # Each head's first row.
    head_sizes: tuple[int, ...]  # Each head's number of rows.
    boundary_id: int  # It stands for the tokens before the first, and before its own last use.


class TokenDigits(Node):
    """Each token's id in base 256, lowest digit first. Any type of float holds these exactly."""


@dataclass(eq=False)
class EmbedNgrams(Node):
    spec: NgramSpec

    @property
    def digits(self) -> CachedRows:
        return cast(CachedRows, self.inputs[0])


class NgramOps(SparseOps):
    def embed_ngrams(self, spec: NgramSpec) -> Node:
        """A row of the table for each head: offset + xor(multiplier * id, over its n-gram) % size.

        The ids are cached in Full pages, where they cost less than a window group would.
        """
        digits = self._cache_rows(self._record(TokenDigits((), NUM_DIGITS)), NUM_DIGITS)
        width = len(spec.head_sizes) * spec.table[0].shape[1]
        return self._record(EmbedNgrams((digits,), width, spec))
