"""Puts an engine together from its options."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sapwood.backends.choice import open_executor
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.core.errors import LoadError
from sapwood.core.ops import Executor, Model
from sapwood.core.options import EngineOptions
from sapwood.engine.intake import Intake, sampling_defaults
from sapwood.engine.pacing import Pacer
from sapwood.engine.scheduler import Scheduler
from sapwood.engine.stepper import Stepper
from sapwood.engine.tiering import add_tiers
from sapwood.models.config import Config
from sapwood.models.from_gguf import checkpoint_from_gguf
from sapwood.models.registry import build_model
from sapwood.text.tokenizer import NoTokenizer, Tokenizer
from sapwood.weights.checkpoint import Checkpoint
from sapwood.weights.gguf import GgufFile, is_gguf, read_gguf
from sapwood.weights.hub import locate

logger = logging.getLogger(__name__)


def load(options: EngineOptions) -> tuple[Intake, Stepper]:
    """What is quick to check comes first, so that a mistake shows before the weights load."""
    options.warn_of_unused()
    with _phase("found the model"):
        source, checkpoint = open_checkpoint(options)
        model = build_model(checkpoint)
    if checkpoint.quantization and not model.converted_bytes:
        logger.warning("--quantization has no effect: the model has no matrices of floats to round")
    if (options.max_model_len or 0) > model.context_length:
        raise LoadError(
            f"--max-model-len {options.max_model_len} is more than the model's "
            f"{model.context_length} tokens"
        )
    with _phase("read the tokenizer"):
        tokenizer = open_tokenizer(source, options)
    with _phase("loaded the weights"):
        executor = open_executor(model, partial(_open_model, options), options)

    inherits = options.generation_config == "auto"
    intake = Intake(
        tokenizer,
        vocab_size=model.vocab_size,
        max_model_len=_fit_context(model.context_length, executor, options),
        end_ids=_end_ids(checkpoint, tokenizer, model.vocab_size),
        defaults=sampling_defaults(checkpoint.generation_config) if inherits else {},
        seed=options.seed,
    )
    add_tiers(stepper := make_stepper(executor, options), model, options)
    return intake, stepper


def make_stepper(executor: Executor, options: EngineOptions) -> Stepper:
    cache = PrefixCache(
        executor.num_pages,
        executor.page_tokens,
        executor.copy_page,
        enabled=options.enable_prefix_caching,
    )
    scheduler = Scheduler(cache, min(options.max_num_seqs, executor.step_tokens))
    return Stepper(executor, scheduler, Pacer(executor.step_tokens))


def _open_model(options: EngineOptions) -> Model:
    return build_model(open_checkpoint(options)[1])


def open_checkpoint(options: EngineOptions) -> tuple[GgufFile | Path, Checkpoint]:
    dummy = options.load_format == "dummy"
    source = _open(options.model, options, revision=options.revision, weights=not dummy)
    if isinstance(source, GgufFile):
        checkpoint = checkpoint_from_gguf(source, dummy=dummy)
    else:
        checkpoint = Checkpoint.from_folder(source, dummy=dummy)
    checkpoint.config |= {"max_model_len": options.max_model_len, **(options.hf_overrides or {})}
    kind = "gguf" if isinstance(source, GgufFile) else "safetensors"
    if options.load_format in ("gguf", "safetensors") and options.load_format != kind:
        raise LoadError(f"--load-format is {options.load_format}, and the model is {kind}")
    if asked := options.quantization:
        own = Config(checkpoint.config).section("quantization_config").get("quant_method")
        if asked in ("q8_0", "q4_0") and not own:
            checkpoint.quantization = asked.upper()
        elif asked.removesuffix("_marlin") != (own or kind):
            raise LoadError(f"--quantization is {asked}, and the model's is {own or 'none'!s:.40}")
    return source, checkpoint


def _open(
    name: str, options: EngineOptions, *, revision: str | None, weights: bool
) -> GgufFile | Path:
    """A GGUF file, or else a folder. Any other file stands for the folder that it is in."""
    path = locate(name, revision=revision, cache_dir=options.download_dir, weights=weights)
    if is_gguf(path):
        return read_gguf(path)
    if path.is_file() and path.suffix not in (".json", ".safetensors"):
        raise LoadError(f"{path} is not a GGUF file")
    return path if path.is_dir() else path.parent


def open_tokenizer(source: GgufFile | Path, options: EngineOptions) -> Tokenizer:
    is_bare = isinstance(source, Path) and not (source / "tokenizer.json").exists()
    if options.tokenizer is not None:
        source = _open(options.tokenizer, options, revision=None, weights=False)
    elif is_bare and options.load_format == "dummy":
        logger.warning("no tokenizer: prompts must be token ids, and replies have no text")
        return NoTokenizer()

    # Imported late, so that an engine of token ids runs without the tokenizers package.
    from sapwood.text.from_folder import tokenizer_from_folder
    from sapwood.text.from_gguf import tokenizer_from_gguf

    if isinstance(source, GgufFile):
        return tokenizer_from_gguf(source.metadata)
    return tokenizer_from_folder(source)


def _fit_context(context_length: int, executor: Executor, options: EngineOptions) -> int:
    """One request must fit in the cache by itself."""
    capacity = executor.num_pages * executor.page_tokens
    wanted = options.max_model_len or context_length
    if wanted > capacity:
        if options.max_model_len:
            raise LoadError(
                f"--max-model-len {wanted} is more than the {capacity} tokens that the KV cache "
                "holds: lower it, or raise --kv-cache-memory-bytes"
            )
        logger.warning("the KV cache limits the context to %d of %d tokens", capacity, wanted)
    return min(wanted, capacity)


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
