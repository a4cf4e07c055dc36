"""Which waiting request goes next, and how much of it is already cached."""

from collections.abc import Sequence
from itertools import islice

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.tiers import Tiers
from sapwood.engine.scheduling.sequence import Request

WINDOW = 64  # Only so many of the first waiting requests are looked at, however many there are.
MAX_OVERTAKEN = 32  # A request that this many have passed goes next.


def in_order(waiting: Sequence[Request], cache: PrefixCache) -> list[Request]:
    """Within a priority, the longest hit first: it costs least, and its pages may soon be gone."""

    def key(request: Request) -> tuple[int, bool, int]:
        is_due = request.num_overtaken >= MAX_OVERTAKEN
        look_up(request, cache)
        return request.priority, not is_due, 0 if is_due else -len(request.hit.path)

    return sorted(islice((x for x in waiting if x.has_adapter), WINDOW), key=key)


def look_up(request: Request, cache: PrefixCache) -> None:
    """Brings its hit up to date, with whatever scores of its prompt the cache has."""
    partition, tokens, hit = request.partition, request.tokens, request.hit
    if request.is_scoring and request.prompt_logprobs is not None:
        depth = request.sampling.params.prompt_logprobs or 0
        cache.match(partition, tokens, len(request.prompt.token_ids), hit)
        request.prompt_logprobs += cache.scores(hit, 1 + len(request.prompt_logprobs), depth)
    cache.match(partition, tokens, request.first_output, hit)


def is_being_computed(request: Request, running: Sequence[Request], cache: PrefixCache) -> bool:
    """Whether waiting for a running request would add a page or more to this one's hit."""
    path, end = request.hit.path, request.hit.num_tokens + cache.page_tokens
    start = len(path) * cache.page_tokens
    limit = len(request.prompt.token_ids) - 1 if request.is_scoring else request.first_output
    if not cache.enabled or end > limit:
        return False
    return any(
        other.num_confirmed < end
        and other.tokens[start:end] == request.tokens[start:end]
        and other.partition == request.partition
        and other.page_table is not None
        and other.page_table.path[len(path) - 1 : len(path)] == path[-1:]
        for other in running
    )


def is_being_fetched(request: Request, cache: PrefixCache, tiers: Tiers | None) -> bool:
    """Starts the fetch, the first time. Its hit must be up to date."""
    if tiers is None:
        return False
    if request.fetch is None:
        lacks_a_page = request.first_output >= (len(request.hit.path) + 1) * cache.page_tokens
        if not lacks_a_page or not cache.has_room(request.hit, len(request.tokens)):
            return False
        tokens = request.tokens[: request.first_output]
        request.fetch = tiers.fetch(request.partition, tokens, request.hit)
    return request.fetch is None or not request.fetch.is_over
