"""Which waiting request goes next, and how much of it is already cached."""

from collections.abc import Sequence
from itertools import islice

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.tiers import Tiers
from sapwood.engine.scheduling.checkpoints import fork_position
from sapwood.engine.scheduling.sequence import SequenceState

MAX_CONSIDERED = 64  # Only so many of the first waiting requests are looked at in a step.
MAX_OVERTAKEN = 32  # A request that this many have passed goes next.


def in_order(waiting: Sequence[SequenceState], cache: PrefixCache) -> list[SequenceState]:
    """Within a priority, the longest hit first: it costs least, and its pages may soon be gone."""

    def key(sequence: SequenceState) -> tuple[int, bool, int]:
        is_due = sequence.num_overtaken >= MAX_OVERTAKEN
        look_up(sequence, cache)
        num_pages = sequence.hit.num_tokens // cache.page_tokens
        return sequence.spec.priority, not is_due, 0 if is_due else -num_pages

    return sorted(islice((x for x in waiting if x.has_adapter), MAX_CONSIDERED), key=key)


def look_up(sequence: SequenceState, cache: PrefixCache) -> None:
    """Brings a sequence's hit up to date, with whatever prompt logprobs the cache has."""
    partition, tokens, hit = sequence.partition, sequence.tokens, sequence.hit
    if sequence.is_scoring and sequence.prompt_logprobs is not None:
        depth = sequence.sampling.params.prompt_logprobs or 0
        cache.match(partition, tokens, len(sequence.prompt.token_ids), hit)
        sequence.prompt_logprobs += cache.scores(hit, 1 + len(sequence.prompt_logprobs), depth)
    cache.match(partition, tokens, sequence.first_output, hit)


def is_being_computed(
    sequence: SequenceState, running: Sequence[SequenceState], cache: PrefixCache
) -> bool:
    """Whether waiting for a running request would add a page or more to this one's hit."""
    path, end = sequence.hit.path, sequence.hit.num_tokens + cache.page_tokens
    start = len(path) * cache.page_tokens
    limit = len(sequence.prompt.token_ids) - 1 if sequence.is_scoring else sequence.first_output
    if not cache.enabled or end > limit:
        return False
    if cache.checkpoint_tokens:  # Pages are of no use until the checkpoint after them is written.
        starts = ((other, max(end - 1, other.num_confirmed)) for other in running)
        return any(fork_position(sequence, other, x, x + 2) for other, x in starts)
    return any(
        other.num_confirmed < end
        and other.tokens[start:end] == sequence.tokens[start:end]
        and other.partition == sequence.partition
        and other.page_table is not None
        and other.page_table.path[len(path) - 1 : len(path)] == path[-1:]
        for other in running
    )


def is_being_fetched(sequence: SequenceState, cache: PrefixCache, tiers: Tiers | None) -> bool:
    """Whether the sequence waits for a tier. The first call, with a fresh hit, starts the fetch."""
    if tiers is None:
        return False
    if sequence.fetch is None:
        size = cache.page_tokens
        lacks_a_page = sequence.first_output // size > sequence.hit.num_tokens // size
        if not lacks_a_page or not cache.has_room(sequence.hit, len(sequence.tokens)):
            return False
        tokens = sequence.tokens[: sequence.first_output]
        sequence.fetch = tiers.fetch(sequence.partition, tokens, sequence.hit)
    return sequence.fetch is None or not sequence.fetch.is_over
