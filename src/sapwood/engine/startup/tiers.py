"""Opens the tiers that the options ask for."""

import hashlib
import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path

from sapwood.backends import machine, sizing
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.records import Records
from sapwood.cache.stores.base import Store
from sapwood.cache.stores.folder import FolderStore
from sapwood.cache.stores.memory import MemoryStore
from sapwood.cache.tiers import Tiers
from sapwood.cache.ungrouped import UngroupedRecords
from sapwood.core.errors import LoadError, first_line
from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions
from sapwood.engine.scheduling.token_budget import TokenBudget
from sapwood.engine.startup.prefix_cache import measure_state

logger = logging.getLogger(__name__)

REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
DEFAULT_HOST_RATIO = 2


def open_tiers(
    model: Model,
    executor: Executor,
    cache: PrefixCache,
    token_budget: TokenBudget,
    options: EngineOptions,
) -> Tiers | None:
    place, host_bytes = _storage_place(options), _host_bytes(executor, options)
    if place is None and not host_bytes:
        return None
    if not options.enable_prefix_caching:
        raise LoadError("the cache's tiers need prefix caching, which is switched off")

    from sapwood.engine.startup.fingerprint import fingerprint

    digest, ungrouped = fingerprint(model, executor), None
    if (layout := executor.state_layout).windows:
        if not layout.state_pages:
            page = executor.ungrouped_page
            ungrouped = UngroupedRecords(digest, page, executor.page_bytes, measure_state(executor))
        # The fingerprint does not depend on the groups, and the pages do.
        digest = hashlib.sha256(digest + json.dumps(layout.windows).encode()).digest()
    records = Records(digest, executor.page_bytes)
    stores: dict[str, Store] = {}
    if host_bytes:
        stores["host"] = MemoryStore(host_bytes)
        logger.info("host cache: up to %s", sizing.size(host_bytes))
    if place is not None:
        if (size := options.cache_storage_size) < records.record_bytes:
            raise LoadError(f"--cache-storage-size {size} is under a page ({records.record_bytes})")
        longest = max(records.record_bytes, ungrouped.records.record_bytes if ungrouped else 0)
        stores["storage"] = _open_storage(place, size, longest)
        logger.info("cache storage: up to %s", sizing.size(options.cache_storage_size))
    return Tiers(cache, executor, records, stores, token_budget.seconds_per_token, ungrouped)


def _storage_place(options: EngineOptions) -> str | None:
    if options.cache_storage is not None or options.hicache_storage_backend is None:
        return options.cache_storage
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sapwood/kv"
    return os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR") or str(usual)


def _host_bytes(executor: Executor, options: EngineOptions) -> int:
    asked = (options.hicache_size or 0) * 10**9 or (options.kv_offloading_size or 0) * 2**30
    if not (asked or options.hicache_ratio or options.enable_hierarchical_cache):
        return 0
    if executor.is_in_host_memory:
        logger.warning(
            "a host tier has no effect on a CPU, whose cache is there; see --cache-storage"
        )
        return 0
    available = machine.available_bytes()
    device_bytes = executor.num_pages * executor.page_bytes
    if not (asked := asked or (options.hicache_ratio or 0) * device_bytes):
        return min(DEFAULT_HOST_RATIO * device_bytes, available // 2)
    if asked > available:
        sizes = sizing.size(int(asked)), sizing.size(available)
        raise LoadError("the host tier asks for {}, and {} is available".format(*sizes))
    return int(asked)


def _open_storage(place: str, max_bytes: int, record_bytes: int) -> Store:
    """A URL may hold a password, so no message repeats one."""
    if place.startswith(REDIS_SCHEMES):
        if find_spec("redis") is None:
            raise LoadError(
                '--cache-storage needs redis: run `pip install ".[redis]"` in Sapwood\'s folder'
            )
        from sapwood.cache.stores.redis import RedisStore

        try:
            return RedisStore(place, max_bytes)
        except (ValueError, TypeError):
            raise LoadError("--cache-storage is not a valid Redis URL") from None
    if "://" in place or not place:
        raise LoadError(
            f"--cache-storage must be a folder, or begin with {' or '.join(REDIS_SCHEMES)}"
        )
    try:
        return FolderStore(Path(place).expanduser(), max_bytes, record_bytes)
    except OSError as error:
        raise LoadError(f"cannot use --cache-storage {place}: {first_line(error)}") from None
