"""Opens models on a GPU, on a GPU and the CPU, or on a rank for each of several GPUs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from sapwood.backends import sizing
from sapwood.backends.gpu.executor import GpuExecutor, open_platform
from sapwood.backends.gpu.matrices.weights import Matrices
from sapwood.backends.gpu.offload import STEP_TOKENS, Host, SplitExecutor
from sapwood.backends.gpu.platform import CardFullError
from sapwood.backends.offload import Offload, OffloadPlanner, is_asked, report_unused
from sapwood.backends.ray_ranks import placed
from sapwood.backends.stages import Layers, cut_stages
from sapwood.core.errors import LoadError
from sapwood.core.executor import Executor
from sapwood.core.ops import Model, trace
from sapwood.core.options import EngineOptions

logger = logging.getLogger(__name__)


class GpuDevice:
    def __init__(self) -> None:
        self._matrices: Matrices = {}

    def open(
        self, model: Model, options: EngineOptions, reopen: Callable[[], Model], window_groups: bool
    ) -> Executor:
        if options.num_ranks > 1:
            # Ranks need msgspec, which `make gpu-check` does without.
            from sapwood.backends.gpu.parallel.ranks import ParallelExecutor

            with placed(options) as options:
                return ParallelExecutor(model, reopen, options, window_groups)
        planner = OffloadPlanner(Layers(trace(model)), options)
        room = open_platform(options, 0, 0).room_bytes()
        *plans, last = planner.to_try(room, model.context_length)
        if room and not is_asked(options) and any([*plans, last][0]):
            logger.warning("the model does not fit in the card's %s", sizing.size(room))
        for plan in plans:
            try:
                return self._open(model, options, window_groups, planner, plan)
            except CardFullError as error:
                logger.warning("leaving more to the CPU, since %s", str(error))
        try:
            return self._open(model, options, window_groups, planner, last)
        except CardFullError as error:
            advice = "; without -ngl and the flags for experts, it is split to fit"
            raise LoadError(f"{error}{advice * is_asked(options)}") from None

    def open_beside(self, model: Model, options: EngineOptions, cache_tokens: int) -> Executor:
        with self._undoing_a_failure():  # The main model may run without this one.
            executor = GpuExecutor(model, options, shared_matrices=self._matrices)
            capacity = executor.measure_capacity()
            executor.allocate(sizing.pages_beside(cache_tokens, executor.page_tokens, capacity))
        return executor

    def _open(
        self,
        model: Model,
        options: EngineOptions,
        window_groups: bool,
        planner: OffloadPlanner,
        plan: Offload,
    ) -> Executor:
        host = first = None
        if any(plan):
            logger.info("%s", planner.describe(plan))
            step_tokens = options.max_num_batched_tokens or STEP_TOKENS
            options = replace(options, max_num_batched_tokens=step_tokens)
            host = Host(planner, plan, options)
        if plan.num_layers:
            first, model = cut_stages(model, Layers(trace(model)), [plan.num_layers])
        with self._undoing_a_failure():
            card = GpuExecutor(
                model, options, window_groups, shared_matrices=self._matrices, host=host
            )
            if host and first:
                return SplitExecutor(host.open_layers(first, options, window_groups), card)
            card.allocate(card.measure_capacity())
        report_unused(options, plan)
        return card

    @contextmanager
    def _undoing_a_failure(self) -> Iterator[None]:
        """Gives back the memory of a model that cannot be loaded."""
        loaded = set(self._matrices)
        try:
            yield
        except LoadError:
            for key in self._matrices.keys() - loaded:
                del self._matrices[key]
            raise
