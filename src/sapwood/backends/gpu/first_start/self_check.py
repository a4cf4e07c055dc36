"""At first start, compares each fast kernel with its plain definition, and graphs with eager steps.

A kernel is a public method of `PlainKernels`. Each class that overrides it adds a definition, and
the fastest comes first: a library's, Triton's, the plain one. One that fails gives way to the next.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor

from sapwood.backends.gpu.first_start.agreement import (
    TOLERANCES,
    Expectation,
    count_wrong_rows,
    leaves,
)
from sapwood.backends.gpu.first_start.records import Record
from sapwood.backends.gpu.first_start.trial import Trial
from sapwood.backends.gpu.kernels.plain import PlainKernels
from sapwood.backends.gpu.matrices.matrix import Matrix
from sapwood.backends.gpu.parallel.group import RankGroup
from sapwood.backends.gpu.platform import Platform
from sapwood.core.batch import Chunk
from sapwood.core.errors import BackendError, LoadError, first_line
from sapwood.core.graph import Graph, Node
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Floats, Weight

logger = logging.getLogger(__name__)

# On a CPU the tests do this work, which Triton's interpreter makes slow.
CHECKED_DEVICES = ("cuda",)
GRAPHS = "CUDA graphs"  # Their name in a verdict.
# Pieces of graphs pad their rows, which changes tiles, and the rounding adds up over the layers.
GRAPH_TOLERANCE_FACTOR = 8

Failures = dict[str, str]  # Why each definition failed, by a name such as `FusedRows.rms_norm`.


class Steps(Protocol):
    """What the check asks of a `GpuExecutor`."""

    def run_trial(self, batch: Sequence[Chunk]) -> None: ...

    def logits(self, batch: Sequence[Chunk], *, eager: bool = False) -> Floats: ...

    def warm_up(self) -> None: ...


class Switch:
    """Stands in for a kernel's method, which rules may bind before its definition is chosen."""

    def __init__(self, kernels: PlainKernels, name: str) -> None:
        owners = [x for x in type(kernels).__mro__ if name in vars(x)]
        self.definitions = {f"{x.__name__}.{name}": vars(x)[name].__get__(kernels) for x in owners}
        self.target: Callable[..., Any] = getattr(kernels, name)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self.target(*arguments, **keywords)

    def fast_names(self, failures: Failures) -> list[str]:
        """The definitions that are left, other than the plain one."""
        return [name for name in list(self.definitions)[:-1] if name not in failures]

    def choose(self, failures: Failures) -> None:
        self.target = self.definitions[[*self.fast_names(failures), [*self.definitions][-1]][0]]


class SelfCheck:
    """Make it before the kernels are used. Every rank calls its methods at the same time."""

    def __init__(
        self,
        kernels: PlainKernels,
        graph: Graph,
        options: EngineOptions,
        dtype: torch.dtype,
        platform: Platform,
        group: RankGroup,
        split: object = None,
    ) -> None:
        """`split` is whatever else decides which kernels run on this card."""
        self.failures: Failures = {}
        self.is_on = platform.device.type in CHECKED_DEVICES and type(kernels) is not PlainKernels
        self._kernels, self._platform, self._group = kernels, platform, group
        self._is_deterministic, self._tolerance = options.deterministic, TOLERANCES[dtype]
        self._switches: dict[str, Switch] = {}
        self._passed: set[object] = set()  # (definition, kinds of arguments)
        if not self.is_on:
            return
        for name in dir(PlainKernels):
            is_method = isinstance(plain := getattr(PlainKernels, name), FunctionType)
            if is_method and name[0] != "_" and getattr(type(kernels), name) is not plain:
                self._switches[name] = Switch(kernels, name)
                setattr(kernels, name, self._switches[name])
        settings = options.kv_cache_dtype, options.enable_lora and (options.max_lora_rank or 0,)
        sizes = options.max_num_batched_tokens, options.max_num_seqs
        subject = _shapes(graph), dtype, settings, sizes, group, options.deterministic, split
        self._record = Record("check", platform.name, *subject)

    def check_kernels(self, trial: Trial, executor: Steps) -> None:
        """Replaces the kernels that fail. The executor must have no graphs yet."""
        match self._record.load():
            case {"is_complete": bool(is_complete), "failures": dict(failures)}:
                self.failures = failures
            case _:
                is_complete = False
        self._share_failures()
        if self._on_any_rank([not is_complete])[0]:
            logger.info("first start with this model and card: checking the kernels")
            with trial.adapter():
                self._run_until_settled(trial, executor)
                if self._is_deterministic:
                    self._check_same_bits(trial, executor)
            self._save(is_complete=True)
        self._refuse_plain_kernels()
        for switch in self._switches.values():
            switch.choose(self.failures)
        if any(not x.fast_names(self.failures) for x in self._switches.values()):
            self._kernels.can_capture = False  # A plain kernel may wait for the device.
        for name in self.failures:
            self._warn(name)

    def check_graphs(self, trial: Trial, executor: Steps) -> bool:
        """Whether its graphs can be used. This is quick, so each start checks its own."""
        try:
            executor.warm_up()  # A graph's first run also captures it, and proves nothing.
            with trial.adapter():
                for batch in trial.batches():
                    got, expected = (executor.logits(batch, eager=x) for x in (False, True))
                    if not self._are_alike(torch.from_numpy(got), torch.from_numpy(expected)):
                        self.failures[GRAPHS] = "a replay gives other logits than an eager step"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._note_error(GRAPHS, error, is_fatal=self._group.size > 1)  # Others may be waiting.
        self._share_failures()
        if GRAPHS in self.failures:
            self._save(is_complete=True)
            self._warn(GRAPHS)
        return GRAPHS not in self.failures

    def _are_alike(self, logits: Tensor, expected: Tensor) -> bool:
        if self._is_deterministic:
            return count_wrong_rows(logits, expected, 0) == 0
        offsets = expected.mean(1, keepdim=True)  # They mean nothing, and would hide errors.
        tolerance = GRAPH_TOLERANCE_FACTOR * self._tolerance
        count = count_wrong_rows(logits - offsets, expected - offsets, tolerance)
        return count <= len(logits) // 20  # A row's experts may change with its rounding.

    def _run_until_settled(self, trial: Trial, executor: Steps) -> None:
        """A replacement must be checked on the batches that its forerunner passed, too."""
        for name, switch in self._switches.items():
            switch.target = partial(self._checked_call, name)
        count = -1
        while count != len(self.failures):
            count = len(self.failures)
            for batch in trial.batches():
                executor.run_trial(batch)
            self._share_failures()

    def _checked_call(self, kernel: str, /, *arguments: object, **keywords: object) -> object:
        """Calls the first definition that agrees, and checks each only once for like arguments."""
        switch, expectation = self._switches[kernel], None
        kinds = tuple(map(_kind, leaves((arguments, keywords), Matrix)))
        for name in switch.fast_names(self.failures):
            call = partial(switch.definitions[name], *arguments, **keywords)
            if (name, kinds) in self._passed:
                return call()
            plain = partial(getattr(PlainKernels(), kernel), *arguments, **keywords)
            expectation = expectation or Expectation(kernel, plain, (arguments, keywords))
            try:
                result = call()
                self._platform.check()
            except (torch.OutOfMemoryError, LoadError):
                raise
            except Exception as error:  # Each compiler and library has errors of its own.
                self._note_error(name, error)
            else:
                if not (difference := expectation.difference(result, self._tolerance)):
                    self._passed.add((name, kinds))
                    return result
                self.failures[name] = difference
            expectation.restore()
        return [*switch.definitions.values()][-1](*arguments, **keywords)

    def _note_error(self, name: str, error: Exception, *, is_fatal: bool = False) -> None:
        """After a fault the device is lost to this process, so the next start must know."""
        logger.debug("%s failed", name, exc_info=error)
        self.failures[name] = f"{type(error).__name__}: {first_line(error)}"
        try:
            self._platform.check()
        except BackendError:
            is_fatal = True
        if is_fatal:
            self._save(is_complete=name == GRAPHS)
            raise LoadError(
                f"{name} failed on {self._platform.name} ({self.failures[name]}). "
                "Start again: it will not be used"
            ) from error

    def _check_same_bits(self, trial: Trial, executor: Steps) -> None:
        self._refuse_plain_kernels()
        alone, in_parts = trial.two_ways()
        expected, *_, got = (executor.logits(x)[-1].tobytes() for x in (alone, *in_parts))
        if self._on_any_rank([got != expected])[0]:
            raise LoadError(
                f"--deterministic cannot be kept on {self._platform.name}: a prompt's logits "
                "changed with its batch"
            )

    def _refuse_plain_kernels(self) -> None:
        for switch in self._switches.values():
            if self._is_deterministic and not switch.fast_names(self.failures):
                name = [*switch.definitions][-2]
                raise LoadError(
                    f"--deterministic needs {name}, which failed on {self._platform.name} "
                    f"({self.failures[name]}). The plain kernel's bits depend on the batch"
                )

    def _share_failures(self) -> None:
        """Ranks use the same kernels, so that what they all compute has the same bits on each."""
        names = [GRAPHS, *(x for switch in self._switches.values() for x in switch.definitions)]
        for name, failed in zip(
            names, self._on_any_rank([x in self.failures for x in names]), strict=True
        ):
            if failed:
                self.failures.setdefault(name, "it failed on another rank")

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        votes = torch.tensor([flags], dtype=torch.float32, device=self._platform.device)
        return [count > 0 for count in self._group.all_reduce(votes)[0].tolist()]

    def _save(self, *, is_complete: bool) -> None:
        self._record.save({"is_complete": is_complete, "failures": self.failures})

    def _warn(self, name: str) -> None:
        logger.warning(
            "running without %s, more slowly, after a failed check on %s: %s. "
            "To check again, delete %s",
            *(name, self._platform.name, self.failures[name], self._record.path),
        )


def _kind(value: object) -> object:
    """What may make a kernel take another path. An integer is a place, which each layer has."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Matrix):
        return value.num_rows, value.num_columns, repr(value.format)
    return value if isinstance(value, bool | float | str) else type(value)


def _shapes(graph: Graph) -> list[str]:
    """The model's distinct ops, with their settings and their weights' types and shapes."""

    def describe(node: Node) -> str:
        parts = leaves([getattr(node, x.name) for x in fields(node) if x.repr], Weight, Node)
        kinds = ((x.dtype, x.shape) if isinstance(x, Weight) else x for x in parts)
        stable = (x for x in kinds if isinstance(x, tuple | int | float | str))
        return f"{type(node).__name__}{list(dict.fromkeys(stable))}"

    return sorted(set(map(describe, graph.nodes)))
