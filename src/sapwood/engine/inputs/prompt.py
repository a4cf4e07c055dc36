"""A request's first tokens, some of which may stand for an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sapwood.core.weight import Floats


class ImageSpan(NamedTuple):
    """The embeddings of an image or a tile, which take the place of some tokens' own."""

    start: int
    rows: Floats
    digest: int  # A hash of the image's rows, far larger than any token id.
    is_bidirectional: bool  # Whether its tokens attend both ways, and so need one step.

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and the images among them."""

    token_ids: list[int]
    num_truncated: int = 0  # Tokens dropped from its start, at the caller's wish.
    image_spans: Sequence[ImageSpan] = ()

    def keys(self) -> list[int]:
        """The tokens as the prefix cache knows them, with digests for image placeholders."""
        keys = list(self.token_ids)
        for span in self.image_spans:
            keys[span.start : span.end] = [span.digest] * len(span.rows)
        return keys

    def chunk_end(self, start: int, wanted: int, *, may_pass: bool) -> int:
        """The end nearest to `wanted` that cuts no span. It is `start` if none is allowed."""
        for span in self.image_spans:
            if span.is_bidirectional and span.start < wanted < span.end:
                return span.end if span.start <= start and may_pass else max(start, span.start)
        return wanted

    def within(self, start: int, end: int) -> list[ImageSpan]:
        """The image spans that meet these positions, cut to them."""
        return [
            x._replace(
                start=max(start, x.start), rows=x.rows[max(0, start - x.start) : end - x.start]
            )
            for x in self.image_spans
            if x.start < end and x.end > start
        ]
