"""A request's first tokens, some of which may stand for an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sapwood.core.weight import Floats


class ImageSpan(NamedTuple):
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
    image_spans: Sequence[ImageSpan] = ()

    def keys(self) -> list[int]:
        """The tokens as the cache must know them."""
        keys = list(self.token_ids)
        for span in self.image_spans:
            keys[span.start : span.end] = [span.digest] * len(span.rows)
        return keys

    def chunk_end(self, start: int, wanted: int, *, may_pass: bool) -> int:
        """The end nearest to `wanted` that cuts no span. It is `start` if none is allowed."""
        for span in self.image_spans:
            if span.is_span and span.start < wanted < span.end:
                return span.end if span.start <= start and may_pass else max(start, span.start)
        return wanted

    def within(self, start: int, end: int) -> list[ImageSpan]:
        """The insets, cut to these positions."""
        return [
            x._replace(
                start=max(start, x.start), rows=x.rows[max(0, start - x.start) : end - x.start]
            )
            for x in self.image_spans
            if x.start < end and x.end > start
        ]
