"""`sapwood inspect`."""

from collections import Counter

from sapwood.backends import machine, sizing
from sapwood.chat.processor import ChatProcessor
from sapwood.core.errors import LoadError
from sapwood.core.graph import Attention
from sapwood.core.ops import trace
from sapwood.core.options import EngineOptions
from sapwood.engine.model_pool import is_encoder
from sapwood.engine.startup.checkpoints import cut_context, open_checkpoint, open_tokenizer
from sapwood.models.registry import build_model
from sapwood.models.siglip import build_vision


def inspect(options: EngineOptions) -> None:
    """Reads headers, and loads no weights."""
    source, checkpoint = open_checkpoint(options)
    checkpoint.config["is_embedder"] = is_encoder((source, checkpoint), options)
    model, sizes = build_model(checkpoint), Counter[str]()
    sees = model.takes_images and not model.is_encoder
    if sees and not options.language_model_only:
        build_vision(checkpoint, model.config.size("hidden_size"))  # For what it would refuse.
    for weight in model.checkpoint.taken:
        sizes[weight.dtype] += weight.data.size
    layers = trace(model).of_type(Attention)
    cell_bytes = 2 if options.kv_cache_dtype == "auto" else 1
    token_bytes = sum(
        2
        * x.inputs[1].width
        // x.spec.head_dim
        * (x.spec.head_dim * cell_bytes + 4 * (cell_bytes == 1))
        for x in layers
    )
    context = cut_context(options.max_model_len, model.context_length) or model.context_length
    parameters = sum(x.shape[0] * x.shape[1] for x in model.checkpoint.taken if len(x.shape) == 2)
    rows = {
        "Architecture": f"{checkpoint.config['model_type']}, {len(layers)} layers",
        "Parameters": f"{parameters / 1e6:,.0f} million",
        "Tensor types": ", ".join(f"{x} ({n / sizes.total():.0%})" for x, n in sizes.most_common()),
        "Context": f"{context:,} tokens",
    }
    try:
        chat = ChatProcessor(open_tokenizer(source, options), options)
        prompt = (
            "its template's prompt" if chat.capabilities.template_has_tools else "a generic prompt"
        )
        rows["Tool calls"] = f"{chat.capabilities.format_name}, with {prompt}"
        rows["Thinking"] = chat.capabilities.thinking_name or "none"
        if not chat.template.source:
            rows["Tool calls"] = "none: it has no chat template"
    except LoadError as error:
        rows["Tokenizer"] = str(error)
    rows["Weights"] = sizing.size(model.weight_bytes)
    rows["KV cache"] = (
        f"{token_bytes:,} bytes a token, {sizing.size(token_bytes * context)} a context"
    )
    rows["Main memory"] = _fit(model.weight_bytes, model.converted_bytes, token_bytes)
    for name in ("Tool calls", "Thinking", "KV cache", "Main memory") if model.is_encoder else ():
        rows.pop(name, None)
    for name, text in rows.items():
        print(f"{name:14}{''.join(c if c.isprintable() else '?' for c in text)}")


def _fit(weight_bytes: int, converted_bytes: int, token_bytes: int) -> str:
    available = machine.available_bytes()
    spare, here = available - sizing.WORKING_BYTES, f"the {sizing.size(available)} available"
    if spare > weight_bytes:
        return f"fits in {here}, with room for {(spare - weight_bytes) // token_bytes:,} tokens"
    how = "; it would run from its file, slowly" if spare > converted_bytes else ""
    return f"does not fit in {here}{how}"
