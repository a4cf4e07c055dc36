"""Makes the prefix cache that a model's kinds of state need, and fits the context to it."""

import logging

from sapwood.backends import sizing
from sapwood.cache.hybrid_cache import HybridCache
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.sizes import StateSizes
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)


def measure_state(executor: Executor, span_tokens: int = 0) -> StateSizes:
    return StateSizes(
        executor.state_layout,
        executor.page_tokens,
        executor.step_tokens,
        runs_ahead=executor.runs_ahead,
        span_tokens=span_tokens,
    )


def make_cache(executor: Executor, sizes: StateSizes, options: EngineOptions) -> PrefixCache:
    num_pages, enabled = _count_pages(executor, sizes, options), options.enable_prefix_caching
    if sizes.row_pages or sizes.state_pages:
        return HybridCache(num_pages, sizes, executor.copy_page, enabled=enabled)
    return PrefixCache(num_pages, sizes.page_tokens, executor.copy_page, enabled=enabled)


def fit_context(
    asked: int | None,
    context_length: int,
    executor: Executor,
    sizes: StateSizes,
    options: EngineOptions,
) -> int:
    """One request must fit in the cache by itself."""
    num_pages = _count_pages(executor, sizes, options)
    capacity = sizes.longest_sequence(num_pages)
    if most := options.max_total_tokens:
        capacity = min(capacity, sizes.num_pages(most) * sizes.page_tokens)
    if not capacity:
        raise LoadError(
            f"the KV cache has {num_pages * executor.page_bytes} bytes, and this model's state "
            f"for one request takes {sizes.sequence_pages(1) * executor.page_bytes}: "
            "raise --kv-cache-memory-bytes"
        )
    if sizes.state_pages:
        each = sizing.size(sizes.snapshot_pages * executor.page_bytes)
        count = num_pages // sizes.snapshot_pages
        logger.info("recurrent states: %s each, up to %d; a running request holds two", each, count)
    if (wanted := asked or context_length) > capacity:
        if asked:
            raise LoadError(
                f"--max-model-len {wanted} is more than the {capacity} tokens that the KV cache "
                "holds: lower it, or raise --kv-cache-memory-bytes"
            )
        logger.warning("the KV cache limits the context to %d of %d tokens", capacity, wanted)
    return min(wanted, capacity)


def _count_pages(executor: Executor, sizes: StateSizes, options: EngineOptions) -> int:
    """--max-total-tokens allows that many tokens in every paged group, and one request's states."""
    if not (most := options.max_total_tokens):
        return executor.num_pages
    num_pages = sizes.num_pages(most) * (1 + sizes.row_pages) + 2 * sizes.snapshot_pages
    return min(executor.num_pages, num_pages)
