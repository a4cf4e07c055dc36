"""`sapwood inspect`: what a model is, and whether it will load and fit here."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sapwood.backends import machine, sizing
from sapwood.backends.choice import has_usable_gpu
from sapwood.backends.cpu import _native
from sapwood.backends.cpu.executor import CpuExecutor
from sapwood.backends.cpu.lowering import OPS
from sapwood.backends.cpu.matrices import MatrixLoader
from sapwood.backends.cpu.pages import measure_pages
from sapwood.backends.offload import OffloadPlanner
from sapwood.backends.stages import Layers, Stage, pipeline_stages
from sapwood.cache.sizes import StateSizes
from sapwood.chat.processor import ChatProcessor
from sapwood.core.errors import LoadError
from sapwood.core.ops import Model, trace
from sapwood.core.ops.products import Linear
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Weight
from sapwood.engine.encoders.loading import EncoderParts, is_encoder, read_encoder
from sapwood.engine.inputs.towers import in_mmproj, read_tower
from sapwood.engine.speculation.settings import read_settings
from sapwood.engine.startup.checkpoints import (
    Opened,
    cut_context,
    open_checkpoint,
    open_tokenizer,
    wants_mmproj,
)
from sapwood.models.base import Architecture
from sapwood.models.mtp import build_own_head, has_own_head
from sapwood.models.registry import build_model
from sapwood.weights.checkpoint import LAYER_COUNTS
from sapwood.weights.hub import preview
from sapwood.weights.remote import RemoteModel

Rows = dict[str, str]


def inspect(options: EngineOptions) -> None:
    """Builds the model from its headers, and so raises what start-up would. Loads no weights."""
    remote = None
    if options.load_format != "dummy":
        remote = preview(
            options.model,
            revision=options.revision,
            cache_dir=options.download_dir,
            mmproj=wants_mmproj(options),
        )
    opened = open_checkpoint(options, remote)
    if is_encoder(opened, options):
        rows = _encoder_rows(read_encoder(opened, options), options)
    else:
        rows = _generator_rows(opened, remote, options)
    if remote:
        rows["Download"] = f"{sizing.size(remote.download_bytes)}, of which only headers were read"
    verdict = rows.pop("Loads")  # It is printed last.
    rows["Loads"] = "not without a tokenizer" if "Tokenizer" in rows else verdict
    for name, text in rows.items():
        print(f"{name:14}{''.join(c if c.isprintable() else '?' for c in text)}")


def _generator_rows(opened: Opened, remote: RemoteModel | None, options: EngineOptions) -> Rows:
    source, checkpoint = opened
    model = build_model(checkpoint)
    tower = read_tower(source, model, options)
    _check_kernels(model, options)
    context = cut_context(options.max_model_len, model.context_length) or model.context_length
    rows = _model_rows(model, context)
    try:
        chat = ChatProcessor(open_tokenizer(source, options), options)
        rows["Tool calls"] = chat.capabilities.tool_summary
        rows["Thinking"] = chat.capabilities.thinking_summary
        if not chat.template.source:
            rows["Tool calls"] = "none: it has no chat template"
    except LoadError as error:
        rows["Tokenizer"] = str(error)
    rows["Weights"] = sizing.size(model.weight_bytes)
    if remote and remote.mmproj:
        try:
            tower = in_mmproj(*remote.mmproj, model).tower
        except LoadError as error:  # Start-up would go on with text alone.
            rows["Vision tower"] = f"not used: {error}"
    tower_bytes = tower.weight_bytes if tower else 0
    if tower:
        rows["Vision tower"] = f"{sizing.size(tower_bytes)} more"
    if read_settings(options).method == "mtp":
        build_own_head(model)  # Start-up refuses a head that is asked for and cannot be used.
    if has_own_head(model):
        rows["MTP head"] = _describe_head(model)
    return rows | _memory_rows(model, tower_bytes, context, options) | _gpu_rows(model, options)


def _gpu_rows(model: Model, options: EngineOptions) -> Rows:
    """How start-up would divide the model: as the flags say, or to fit this machine's card."""
    rows, room, on_card = Rows(), None, replace(options, device="cuda")
    for stage in pipeline_stages(model, options.pipeline_parallel_size):
        if isinstance(stage, Stage):
            layers, size = stage.layers, sizing.size(stage.weight_bytes)
            rows[f"Stage {len(rows)}"] = f"layers {layers[0]}-{layers[-1]}, {size}"
    wants_gpu = options.device in ("auto", "cuda") and options.backend not in ("native", "jax")
    if wants_gpu and options.num_ranks == 1 and has_usable_gpu():
        from sapwood.backends.gpu.platform import CudaPlatform

        room = CudaPlatform(on_card, 0, 0).room_bytes()
        rows["GPU"] = f"all of it, in the {sizing.size(room)} available"
    planner = OffloadPlanner(Layers(trace(model)), on_card)
    if any(plan := planner.to_try(room, model.context_length)[0]):
        rows["GPU"] = planner.describe(plan)
    return rows


def _describe_head(model: Architecture) -> str:
    try:
        return f"{sizing.size(build_own_head(model)[1].weight_bytes)} more, for speculation"
    except LoadError as error:  # Start-up would go on without it.
        return f"not used: {error}"


def _encoder_rows(parts: EncoderParts, options: EngineOptions) -> Rows:
    model, pooling = parts.model, parts.pooling
    _check_kernels(model, options)
    rows = _model_rows(model, parts.max_tokens)
    if parts.is_reranker:
        rows["Scores"] = "probabilities" if pooling.has_sigmoid else "logits"
        rows["Scores"] += ", of a pair in a template" if parts.template else ""
    else:
        width = parts.head.vocab_size if parts.head else model.width
        rows["Embeddings"] = f"{width:,} values, by {pooling.pooling} pooling"
        if names := [name for name, prompt in pooling.prompts.items() if prompt]:
            rows["Prompts"] = ", ".join(names)
    return rows | {"Weights": sizing.size(model.weight_bytes)} | _fit_rows(model)


def _model_rows(model: Architecture, context: int) -> Rows:
    taken, sizes = model.checkpoint.taken, Counter[str]()
    for weight in taken:
        sizes[weight.dtype] += weight.data.size
    num_layers = next(filter(None, map(model.config.get, LAYER_COUNTS)))
    parameters = sum(x.shape[0] * x.shape[1] for x in taken if len(x.shape) == 2)
    return {
        "Architecture": f"{model.config.get('model_type')}, {num_layers} layers",
        "Parameters": f"{parameters / 1e6:,.0f} million",
        "Tensor types": ", ".join(f"{x} ({n / sizes.total():.0%})" for x, n in sizes.most_common()),
        "Context": f"{context:,} tokens",
    }


def _check_kernels(model: Architecture, options: EngineOptions) -> None:
    """Refuses an op or a type of matrix that the CPU backend lacks, by loading a row of zeros."""
    if options.backend not in ("auto", "native"):
        return
    OPS.check(trace(model))
    loader = MatrixLoader(_native.Device("portable", 1))
    matrices = {x.dtype: x for x in model.checkpoint.taken if len(x.shape) == 2}
    for dtype, matrix in matrices.items():
        if dtype not in ("I32", "I64"):  # These are tables of indices.
            row = np.zeros((1, matrix.data.shape[1]), np.uint8)
            loader.matrix(Linear(Weight(matrix.name, dtype, (1, matrix.shape[1]), row)))


def _memory_rows(model: Model, tower_bytes: int, context: int, options: EngineOptions) -> Rows:
    """For one request, in the pages of the CPU backend."""
    page_bytes, layout = measure_pages(model, is_int8=options.kv_cache_dtype != "auto")
    step_tokens = options.max_num_batched_tokens or sizing.CPU_STEP_TOKENS
    sizes = StateSizes(layout, CpuExecutor.page_tokens, step_tokens)
    token_bytes = page_bytes // sizes.page_tokens
    context_size = sizing.size(sizes.sequence_pages(context) * page_bytes)
    rows = {"KV cache": f"{token_bytes:,} bytes a token, {context_size} a context"}
    if sizes.row_pages:
        window_bytes = token_bytes * sizes.row_pages
        rows["Windows"] = (
            f"{window_bytes:,} bytes more for each of the last {sizes.window:,} tokens"
        )
    if sizes.state_pages:
        state_size = sizing.size(sizes.snapshot_pages * page_bytes)
        rows["Recurrent"] = f"{state_size} a state: two for a running request, one for a snapshot"
    rows |= _fit_rows(model, tower_bytes)
    if sizing.fits_in_memory(held_bytes := model.weight_bytes + tower_bytes):
        cache_bytes = sizing.host_cache_bytes(held_bytes, options.kv_cache_memory_bytes)
        num_tokens = sizes.longest_sequence(cache_bytes // page_bytes)
        rows["Main memory"] += f", with a cache for {num_tokens:,} tokens"
    return rows


def _fit_rows(model: Model, tower_bytes: int = 0) -> Rows:
    here = f"the {sizing.size(machine.available_bytes())} available"
    if sizing.fits_in_memory(model.weight_bytes + tower_bytes):
        return {"Main memory": f"fits in {here}", "Loads": "yes"}
    if sizing.fits_in_memory(model.converted_bytes + tower_bytes):
        fit = f"does not fit in {here}; it would run from its file, slowly"
        return {"Main memory": fit, "Loads": "yes"}
    return {"Main memory": f"does not fit in {here}", "Loads": "not in this machine's main memory"}
