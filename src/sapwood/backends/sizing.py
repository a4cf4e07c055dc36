"""How large a step and the KV cache may be."""

import logging

from sapwood.backends import machine
from sapwood.core.errors import LoadError

logger = logging.getLogger(__name__)

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 8192
MIN_ADAPTER_SLOTS, MAX_ADAPTER_SLOTS = 8, 256
USUAL_MAX_RANK = 64
WORKING_BYTES = 128 << 20  # Activations, the tokenizer and the server.


def fits_in_memory(weight_bytes: int) -> bool:
    return weight_bytes + WORKING_BYTES < machine.available_bytes()


def host_cache_bytes(weight_bytes: int, asked: int | None) -> int:
    """The size of a cache in main memory, beside weights that are yet to be loaded."""
    available, needed = machine.available_bytes(), weight_bytes + WORKING_BYTES
    if needed >= available:
        raise LoadError(
            f"the model is too large for memory: it needs {size(needed)} "
            f"and {size(available)} is available; a quantised GGUF file is smaller"
        )
    return granted(asked, available - needed) or (available - needed) // 2


def granted(asked: int | None, spare: int) -> int | None:
    """Returns the cache size that the user asked for, unless it is more than is spare."""
    if asked is not None and asked > spare:
        raise LoadError(
            f"--kv-cache-memory-bytes asks for {size(asked)}, "
            f"and {size(spare)} is available beside the model"
        )
    return asked


def count_pages(cache_bytes: int, page_bytes: int) -> int:
    if cache_bytes < page_bytes:
        raise LoadError(f"a KV cache of {cache_bytes} bytes is under a page ({page_bytes})")
    return cache_bytes // page_bytes


def log_sizes(weight_bytes: int, cache_bytes: int, num_tokens: int) -> None:
    sizes = size(weight_bytes), size(cache_bytes), f"{num_tokens:,}"
    logger.info("weights: %s; KV cache: up to %s, or %s tokens", *sizes)


def size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


def count_adapter_slots(asked: int | None, slot_bytes: int, spare_bytes: int) -> int:
    """Adapter slots get a tenth of the memory that is spare."""
    return asked or max(MIN_ADAPTER_SLOTS, min(MAX_ADAPTER_SLOTS, spare_bytes // 10 // slot_bytes))


def pages_beside(num_tokens: int, page_tokens: int, capacity: int) -> int:
    """The pages of a secondary model, which must leave most of the memory to the main one."""
    return max(1, min(-(-num_tokens // page_tokens), capacity // 4))
