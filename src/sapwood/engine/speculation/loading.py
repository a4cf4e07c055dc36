"""Opens the model together with the drafter that the settings name, or that suits it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from sapwood.backends import sizing
from sapwood.backends.choice import Backend
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.options import EngineOptions
from sapwood.engine.speculation.draft_models import build_draft
from sapwood.engine.speculation.drafts import Drafter
from sapwood.engine.speculation.lookup import LookupDrafter
from sapwood.engine.speculation.models import HeadDrafter, ModelDrafter
from sapwood.engine.speculation.policy import DraftLengthPolicy, DraftSource
from sapwood.engine.speculation.settings import (
    LOOKUPS,
    SpeculativeConfig,
    names_drafter,
    read_settings,
)
from sapwood.models.base import Architecture
from sapwood.models.draft_heads import DraftHead
from sapwood.models.mtp import Mtp, build_own_head, has_own_head
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

DRAFT_CACHE_TOKENS = 1 << 17
NO_HEAD = "starting without the multi-token prediction head: %s"


@dataclass(frozen=True)
class Speculation:
    """An open model, and what drafts for it."""

    executor: Executor
    stored_as: Architecture  # The model whose fingerprint names the pages in cache tiers.
    source: DraftSource | None
    lookup: DraftSource | None = None  # Asked before the source.

    def policy(self, cache: PrefixCache) -> DraftLengthPolicy | None:
        if not self.source:
            return None
        limits = self.source.max_length, self.executor.step_tokens
        return DraftLengthPolicy(self.source.drafter, cache, *limits, self.lookup)


def open_with_drafter(
    model: Architecture,
    options: EngineOptions,
    backend: Backend,
    tokenizer: Tokenizer,
    open_model: Callable[..., Executor],
) -> Speculation:
    """Unless the options name a drafter, it is the model's own head, if that can be used.

    `open_model` takes a model, and changes to the options.
    """
    settings = read_settings(options, "suffix" if backend.options.backend == "native" else "off")
    if names_drafter(options) or not (own := _default_head(model, backend.options)):
        target, draft = build_draft(settings, model, options, tokenizer)
        source = _open_source(settings, draft, backend)
        # Stored pages hit with or without an MTP head. With any other head, they keep the
        # fingerprint of the graph that exposes its states, under which they were first stored.
        return Speculation(open_model(target), model if isinstance(draft, Mtp) else target, source)

    # The model opens first, so a head that nobody asked for takes nothing from its cache.
    target, head = own
    executor = open_model(target, speculative_algorithm="NEXTN")
    lookup = _open_source(settings, None, backend)  # It is better than a head at quoting.
    try:
        source = _open_source(replace(settings, method="mtp"), head, backend)
    except LoadError as error:
        logger.warning(NO_HEAD, error)
        return Speculation(executor, model, lookup)
    return Speculation(executor, model, source, lookup)


def _default_head(
    model: Architecture, options: EngineOptions
) -> tuple[Architecture, DraftHead] | None:
    """The model as its own head needs it, and that head, if it has one that may start unasked."""
    # With several ranks, a head would be whole on the first, and crowd it.
    if options.num_ranks > 1 or not has_own_head(model):
        return None
    try:
        target, head = build_own_head(model)
    except LoadError as error:
        logger.warning(NO_HEAD, error)
        return None
    # By default the cache takes half of what the model leaves, so the head must fit in the rest.
    beside_bytes = head.weight_bytes + (options.kv_cache_memory_bytes or head.weight_bytes)
    if options.device == "cpu" and not sizing.fits_in_memory(model.weight_bytes + beside_bytes):
        logger.warning(NO_HEAD, "it does not fit in memory beside the model")
        return None
    return target, head


def _open_source(
    settings: SpeculativeConfig, model: Architecture | None, backend: Backend
) -> DraftSource | None:
    if settings.method == "off":
        return None
    drafter: Drafter
    if model is None:
        assert settings.method in LOOKUPS
        lengths = {"shortest": settings.prompt_lookup_min, "longest": settings.prompt_lookup_max}
        drafter = LookupDrafter(remembers=settings.method == "suffix", **lengths)
    else:
        executor = backend.open_beside(model, DRAFT_CACHE_TOKENS, None)
        kind = HeadDrafter if isinstance(model, DraftHead) else ModelDrafter
        drafter = kind(executor, model.context_length)
    is_head = isinstance(model, DraftHead)
    name = type(model).__name__.lower() if is_head else settings.method or "draft_model"
    logger.info("speculation: %s, up to %d tokens", name, settings.max_length)
    return DraftSource(drafter, settings.max_length)
