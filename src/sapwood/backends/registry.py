"""The backends, each of which registers itself in its package's `__init__.py`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

from sapwood.core.executor import Executor
from sapwood.core.ops import Model
from sapwood.core.options import EngineOptions


class Device(Protocol):
    """A backend that has started. Its models share its threads, and any weights in common."""

    def open(
        self, model: Model, options: EngineOptions, reopen: Callable[[], Model], window_groups: bool
    ) -> Executor:
        """See `Backend.open`."""

    def open_beside(self, model: Model, options: EngineOptions, cache_tokens: int) -> Executor:
        """See `Backend.open_beside`."""


@dataclass(frozen=True)
class BackendSpec:
    """What is known of a backend without importing its kernels."""

    name: str  # The value of --backend.
    start: Callable[[EngineOptions], Device]
    devices: tuple[str, ...]  # The values of --device that it takes.
    default_for: str | None = None  # The device on which `--backend auto` chooses it.
    packages: tuple[str, ...] = ()  # Those that it needs beyond the base install.
    extra: str = "gpu"  # The extra of Sapwood's package that installs those.
    unused_options: tuple[str, ...] = ()
    has_tensor_parallelism: bool = False
    has_pipeline_parallelism: bool = False
    has_expert_parallelism: bool = False
    can_span_machines: bool = False  # Whether its ranks can be Ray's actors.
    can_offload: bool = False  # Whether it can leave layers or experts to the CPU's kernels.
    can_be_deterministic: bool = False
    can_map_weights: bool = False
    has_fp8_cache: bool = False


_registered: dict[str, BackendSpec] = {}


def register(spec: BackendSpec) -> None:
    _registered[spec.name] = spec


def all_backends() -> dict[str, BackendSpec]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], "sapwood.backends."):
        if module.ispkg:
            import_module(module.name)
    return _registered
