"""What the engine asks of a backend in one step, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.core.weight import Floats

# A step samples once for each request, and at most this many more: a row of logits can be 1 MB.
MAX_SCORED_TOKENS = 128
# A step may pass any of its limits by this many tokens, so as not to cut a span.
MAX_SPAN_TOKENS = 1120

RopePosition = tuple[int, int, int]  # On each of the axes that `Rope.axes` names.


def placeholder(sample_index: int) -> int:
    """Stands for a token that the previous step is sampling."""
    return -1 - sample_index


class Filters(NamedTuple):
    """llama.cpp's filters, in the order that they apply. Each sees what the one before has left.

    Of equal logits, the lower id counts as likelier.
    """

    top_n_sigma: float = 0.0  # Keeps logits within this many standard deviations of the largest.
    top_k: int = 0
    typical_p: float = 1.0  # Keeps this share, of the tokens whose surprise is nearest the entropy.
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_threshold: float = 1.0  # Of the tokens that are this likely, keeps only the least likely.
    min_keep: int = 1  # The last four filters leave at least this many tokens.


@dataclass(slots=True)
class SampleSpec:
    """What to do with one row of logits. Adjustments apply in the order of these fields.

    A backend reads a spec during the call that brings it, after which the caller may change it.
    """

    given_token: int = -1  # Scores this token in place of choosing one.
    num_logprobs: int = -1  # How many of the likeliest tokens to report; -1 for no logprobs at all.
    allowed: bytes = b""  # A bit for each token, lowest first; empty allows all.
    banned: Sequence[int] = ()  # Never changed in place, since a device keeps it as a mask.
    bias: Sequence[tuple[int, float]] = ()
    # Prompt, then output; empty when no penalty applies. A device keeps counts of each such object
    # from step to step, so one that is used again may only have grown.
    history: Sequence[int] = ()
    undrafted: Sequence[int] = ()  # Where `history` is a copy that ends in a draft, its original.
    num_prompt_tokens: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry: Sequence[tuple[int, float]] = ()  # Added to the logits, as `bias` is, but later.
    filters: Filters | None = None
    temperature: float = 0.0  # 0 is greedy, and ties go to the lowest id.
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    noise_key: int = 0  # 64 bits which, with a token's id, fix that token's Gumbel noise.


UNUSED_SAMPLE = SampleSpec()  # For a row whose spec comes later, or whose result nobody reads.


class SampledToken(NamedTuple):
    """The result of one `SampleSpec`."""

    token_id: int  # -1 if the logits are not finite, or no token is left to choose.
    logprob: float  # This and the rest are of the unadjusted logits, and only if asked for.
    rank: int
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first.


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request. A step's batch is a list of these."""

    token_ids: Sequence[int]
    start: int  # The position of the first token.
    page_ids: Sequence[int]  # From position 0 to at least the last token.
    samples: Sequence[SampleSpec] = ()  # One for each of the last len(samples) tokens.
    adapter: int = -1  # The slot of the request's adapter, if it has one.
    # For `Ops.input_embeddings`: (first position, rows).
    input_embeddings: Sequence[tuple[int, Floats]] = ()
    spans: Sequence[tuple[int, int]] = ()  # (first, end) of positions that attend both ways.
    # A page table for each group of window layers. A page behind the window may be -1.
    window_page_ids: Sequence[Sequence[int]] = ()
    state_in: Sequence[int] = ()  # The pages of the recurrent state to start from; none for zeros.
    num_replayed: int = 0  # How many of `state_in`'s pending tokens to fold in first.
    # (position, pages) to write the recurrent state to. Tokens past the last one are left pending.
    state_out: Sequence[tuple[int, Sequence[int]]] = ()
    # One for each token. With none, a token has its own position on every axis.
    rope_positions: Sequence[RopePosition] = ()
    # These two are only for a `JoiningExecutor`. Ascending positions for the tokens, in place of
    # consecutive ones. None is later than the token's own would be.
    positions: Sequence[int] = ()
    # Zeros for each position up to the chunk's end. The step adds the attention that each one gets,
    # from every layer, head and token, in fixed point.
    key_weights: NDArray[np.int64] | None = None
