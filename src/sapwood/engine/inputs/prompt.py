"""A request's first tokens, some of which may stand for an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from sapwood.core.batch import RopePosition
from sapwood.core.state import PAGE_TOKENS
from sapwood.core.weight import Floats

MIN_RECOMPUTED = 96


class ImageSpan(NamedTuple):
    """The embeddings of an image or a tile, which take the place of some tokens' own."""

    start: int
    rows: Floats
    digest: int  # A hash of the image's rows, far larger than any token id.
    is_bidirectional: bool  # Whether its tokens attend both ways, and so need one step.
    grid_width: int = 0  # Tokens in each of its lines, if RoPE sees them as a grid.
    token_id: int | None = None  # The model is given this id for each token, and not the prompt's.

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and the images or passages among them."""

    token_ids: list[int]
    num_truncated: int = 0  # Tokens dropped from its start, at the caller's wish.
    image_spans: Sequence[ImageSpan] = ()
    # For passages that are computed apart: where each begins, and where the last ends.
    passage_bounds: Sequence[int] = ()

    @property
    def num_recomputed(self) -> int:
        """How many tokens of the passages after the first are computed again, to join them."""
        num_copied = self.passage_bounds[-1] - self.passage_bounds[1]
        return min(num_copied, max(MIN_RECOMPUTED, num_copied // 10))

    @property
    def num_borrowed(self) -> int:
        """The most tokens of cache that it takes besides its own, for one passage at a time."""
        return max(b - a for a, b in pairwise(self.passage_bounds[1:])) + 3 * PAGE_TOKENS

    def alone(self, index: int) -> list[int]:
        """One passage's tokens, after those that precede all the passages."""
        first, (start, end) = self.passage_bounds[0], self.passage_bounds[index : index + 2]
        return self.token_ids[:first] + self.token_ids[start:end]

    def cached_as(self) -> list[list[int]]:
        """The prefixes under which the cache would hold it: its keys, or each passage alone."""
        return list(map(self.alone, range(len(self.passage_bounds) - 1))) or [self.keys()]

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

    def rope_positions(self, start: int, end: int) -> list[RopePosition]:
        """Empty if each is the token's own position. The range may go on past the prompt.

        A grid's tokens have one time, and their lines and columns count from it. The text after
        it goes on from the greatest of those, and so falls behind its own positions.
        """
        grids = [span for span in self.image_spans if span.grid_width and span.start < end]
        positions: list[RopePosition] = []
        lag = 0
        for span in grids:
            positions += [(i - lag,) * 3 for i in range(start, span.start)]
            first, width = span.start - lag, span.grid_width
            own = range(max(start, span.start) - span.start, min(end, span.end) - span.start)
            positions += [(first, first + i // width, first + i % width) for i in own]
            lag += len(span.rows) - max(width, len(span.rows) // width)
            start = max(start, span.end)
        return positions + [(i - lag,) * 3 for i in range(start, end)] if grids else []

    def within(self, start: int, end: int) -> list[ImageSpan]:
        """The image spans that meet these positions, cut to them."""
        return [
            x._replace(
                start=max(start, x.start), rows=x.rows[max(0, start - x.start) : end - x.start]
            )
            for x in self.image_spans
            if x.start < end and x.end > start
        ]
