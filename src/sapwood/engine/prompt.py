"""A request's first tokens, some of which may stand for an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sapwood.core.weight import Floats


class Inset(NamedTuple):
    """Rows that take the place of some tokens' embeddings."""

    start: int
    rows: Floats
    digest: int  # Of what they were made from. Far larger than any token id.
    is_span: bool  # They attend both ways, and so are computed in one step.

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    num_truncated: int = 0  # Dropped from its start, at the caller's wish.
    insets: Sequence[Inset] = ()

    def keys(self) -> list[int]:
        """The tokens as the cache must know them."""
        keys = list(self.token_ids)
        for inset in self.insets:
            keys[inset.start : inset.end] = [inset.digest] * len(inset.rows)
        return keys

    def chunk_end(self, start: int, wanted: int, *, may_pass: bool) -> int:
        """The end nearest to `wanted` that cuts no span. It is `start` if none is allowed."""
        for inset in self.insets:
            if inset.is_span and inset.start < wanted < inset.end:
                return inset.end if inset.start <= start and may_pass else max(start, inset.start)
        return wanted

    def within(self, start: int, end: int) -> list[Inset]:
        """The insets, cut to these positions."""
        return [
            x._replace(
                start=max(start, x.start), rows=x.rows[max(0, start - x.start) : end - x.start]
            )
            for x in self.insets
            if x.start < end and x.end > start
        ]
