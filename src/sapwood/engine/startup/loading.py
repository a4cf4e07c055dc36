"""Puts an engine together from its options."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.backends import machine
from sapwood.backends.choice import Backend
from sapwood.backends.ray_ranks import placed
from sapwood.cache.sizes import StateSizes
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Floats
from sapwood.engine.adapters.loading import backend_changes, open_registry, open_slots
from sapwood.engine.adapters.registry import LoraRegistry
from sapwood.engine.core import EngineCore
from sapwood.engine.engine import Engine
from sapwood.engine.inputs.passages import PassageProcessor
from sapwood.engine.inputs.processor import InputProcessor, check_overrides, sampling_defaults
from sapwood.engine.inputs.tower_runner import TowerRunner
from sapwood.engine.inputs.vision import Vision, VisionEncoder, read_vision
from sapwood.engine.messages import CoreLimits
from sapwood.engine.process.client import CoreProcess, ProcessCompiler
from sapwood.engine.scheduling.scheduler import Scheduler
from sapwood.engine.scheduling.token_budget import TokenBudget
from sapwood.engine.speculation.draft_models import build_draft
from sapwood.engine.speculation.loading import open_with_drafter
from sapwood.engine.speculation.settings import read_settings
from sapwood.engine.startup.checkpoints import Opened, cut_context, open_checkpoint, open_tokenizer
from sapwood.engine.startup.prefix_cache import fit_context, make_cache, measure_state
from sapwood.engine.startup.tiers import open_tiers
from sapwood.models.base import Architecture
from sapwood.models.causal_lm import CausalLM
from sapwood.models.registry import build_model
from sapwood.text.tokenizer import Tokenizer
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.gguf import GgufFile

logger = logging.getLogger(__name__)


class ModelParts(NamedTuple):
    """A generator that has passed every quick check, and is yet to be loaded."""

    options: EngineOptions
    model: Architecture
    tokenizer: Tokenizer
    end_ids: frozenset[int]
    generation_config: Mapping[str, Any]
    asked_length: int | None
    adapters: LoraRegistry | None
    vision: Vision | None


def start_engine(options: EngineOptions, opened: Opened, backend: Backend) -> Engine:
    """On a GPU, the core gets a process: the device would wait whenever HTTP had the GIL."""
    isolation = options.engine_isolation
    if isolation == "thread" or (isolation == "auto" and backend.options.device == "cpu"):
        return Engine(*load(options, opened, backend))
    with placed(backend.options) as backend_options:  # Only this process is a part of Ray.
        return _start_process(options, opened, backend_options)


def _start_process(
    options: EngineOptions, opened: Opened, backend_options: EngineOptions
) -> Engine:
    process = CoreProcess(options, backend_options)
    try:
        parts = read_model(options, opened)  # The engine's process reads the same meanwhile.
        limits = process.wait_until_loaded()
        if parts.adapters:
            parts.adapters.max_rank = limits.max_adapter_rank
        compiler = ProcessCompiler(process)
        return Engine(_input_processor(parts, limits, process.encode_tile, compiler), process)
    except BaseException:
        process.kill()
        raise


def load(
    options: EngineOptions, opened: Opened | None = None, backend: Backend | None = None
) -> tuple[InputProcessor, EngineCore]:
    """Both sides of an engine, in this process."""
    parts = read_model(options, opened)
    core, tower, limits = open_core(parts, backend or Backend(options))
    return _input_processor(parts, limits, tower.encode if tower else None), core


def read_model(options: EngineOptions, opened: Opened | None = None) -> ModelParts:
    """All that is quick to check, so that a mistake shows before the weights load."""
    check_overrides(options.override_generation_config or {})
    with _phase("read the model's headers"):
        source, checkpoint = opened or open_checkpoint(options)
        model = build_model(checkpoint)
    if checkpoint.quantization and not model.converted_bytes:
        logger.warning("--quantization has no effect: the model has no matrices of floats to round")
    asked = cut_context(options.max_model_len, model.context_length)
    with _phase("read the tokenizer"):
        tokenizer = open_tokenizer(source, options)
        _release_vocabulary(source)
    return ModelParts(
        options,
        model,
        tokenizer,
        _end_ids(checkpoint, tokenizer, model.vocab_size),
        checkpoint.generation_config if options.generation_config == "auto" else {},
        asked,
        open_registry(model, options),
        read_vision(source, model, tokenizer, options),
    )


def open_core(
    parts: ModelParts, backend: Backend
) -> tuple[EngineCore, TowerRunner | None, CoreLimits]:
    """Loads the weights: all that uses the device."""
    options, model, adapters, vision = parts.options, parts.model, parts.adapters, parts.vision
    with _phase("loaded the weights"):
        tower = TowerRunner(vision.tower, vision.layout.max_tokens, backend) if vision else None
        reopen = partial(_open_model, options, _copied_head(model), takes_images=vision is not None)
        changes = backend_changes(adapters, options)

        def open_model(target: Architecture, **more: Any) -> Executor:
            # The tiers do not take this one, so that stored pages hit with or without a tower.
            served = target.with_images() if vision else target
            return backend.open(served, reopen, window_groups=True, **changes, **more)

        speculation = open_with_drafter(model, options, backend, parts.tokenizer, open_model)
        executor = speculation.executor

    sizes = measure_state(executor, vision.span_tokens if vision else 0)
    max_model_len = fit_context(parts.asked_length, model.context_length, executor, sizes, options)
    cache = make_cache(executor, sizes, options)
    token_budget = TokenBudget(executor.step_tokens, options.pipeline_parallel_size)
    tiers = open_tiers(speculation.stored_as, executor, cache, token_budget, options)
    max_running = _max_running(executor, options)
    core = EngineCore(
        executor,
        Scheduler(cache, max_running, tiers, options.pipeline_parallel_size),
        token_budget,
        speculation.policy(cache),
        open_slots(adapters, executor, options) if adapters else None,
    )
    max_rank = adapters.max_rank if adapters else None
    cache_tokens = cache.num_pages * cache.page_tokens
    refusal = getattr(executor, "join_refusal", "only the native CPU backend can join passages")
    refusal = refusal or (None if cache.enabled else "prefix caching is off")
    if refusal and options.document_reuse == "independent":
        raise LoadError(f"--document-reuse independent is not supported: {refusal}")
    return core, tower, CoreLimits(max_model_len, max_running, max_rank, cache_tokens, refusal)


def make_core(executor: Executor, sizes: StateSizes, options: EngineOptions) -> EngineCore:
    """A core with no tiers, drafts or adapters, around an executor that is already open."""
    cache, max_running = make_cache(executor, sizes, options), _max_running(executor, options)
    scheduler = Scheduler(cache, max_running, num_stages=options.pipeline_parallel_size)
    return EngineCore(executor, scheduler, TokenBudget(executor.step_tokens, scheduler.num_stages))


def _input_processor(
    parts: ModelParts,
    limits: CoreLimits,
    encode_tile: Callable[[Floats], Floats] | None,
    compiler: ProcessCompiler | None = None,
) -> InputProcessor:
    options, vision = parts.options, None
    if parts.vision and encode_tile:
        vision = VisionEncoder(parts.vision, parts.tokenizer, options, encode_tile)
    overrides = options.override_generation_config or {}
    return InputProcessor(
        parts.tokenizer,
        vocab_size=parts.model.vocab_size,
        max_model_len=limits.max_model_len,
        end_ids=parts.end_ids,
        defaults=sampling_defaults({**parts.generation_config, **overrides}),
        seed=options.seed,
        adapters=parts.adapters,
        vision=vision,
        compiler=compiler,
        passages=PassageProcessor(parts.tokenizer, limits.cache_tokens, limits.join_refusal),
    )


def _release_vocabulary(source: GgufFile | Path) -> None:
    """Frees what building a tokenizer took, so that the weights do not come on top of it.

    For Gemma 4's vocabulary that is 130 MB, most of it the lists in a GGUF file's metadata.
    """
    if isinstance(source, GgufFile):
        for name in ("tokens", "token_type", "scores", "merges"):
            source.metadata.pop(f"tokenizer.ggml.{name}", None)
    machine.release_freed_memory()


def _max_running(executor: Executor, options: EngineOptions) -> int:
    return min(options.max_num_seqs, executor.step_tokens)


def _copied_head(model: Architecture) -> str | None:
    """The name of a stored head that has proved to be a copy of the embeddings."""
    head = (model.checkpoint.weights or {}).get("lm_head.weight")
    is_tied = isinstance(model, CausalLM) and model.head.weight is model.embedding
    is_unread = head and not head.compute and head not in model.checkpoint.taken
    return head.name if head and is_tied and is_unread else None


def _open_model(options: EngineOptions, copied_head: str | None, *, takes_images: bool) -> Model:
    """Opens the model again, in a rank's process, which need not compare those two as well."""
    checkpoint = open_checkpoint(options)[1]
    if weights := checkpoint.weights:
        checkpoint.weights = {name: x for name, x in weights.items() if x.name != copied_head}
    model = build_model(checkpoint)
    model = build_draft(read_settings(options, warns=False), model, options, None)[0]
    return model.with_images() if takes_images else model


def _end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    ids: list[object] = list(tokenizer.end_token_ids)
    for config in (checkpoint.config, checkpoint.generation_config):
        listed = config.get("eos_token_id")
        ids += listed if isinstance(listed, list) else [listed]
    return frozenset(i for i in ids if isinstance(i, int) and 0 <= i < vocab_size)


@contextmanager
def _phase(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    logger.info("%s in %.2f s", name, time.perf_counter() - began)
