"""Whether a fast kernel does what its plain definition does, as far as rounding lets it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from sapwood.backends.gpu.matrices.matrix import Matrix

# The error that a row may have, over its size plus a typical row's, for each type of activations.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
# Cells of one byte may be rounded to the next code.
BYTE_TOLERANCES = {torch.int8: 2e-2, torch.float8_e4m3fn: 7e-2, torch.float8_e5m2: 0.14}
# Kernels that choose. Rounding may break a near tie either way, so one row in a hundred may differ.
CHOOSERS = ("route", "sample", "select_keys")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def leaves(value: object, *whole: type) -> Iterator[object]:
    """All that nested tuples, lists, dicts and dataclasses hold. A `whole` is not opened."""
    if isinstance(value, dict):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, whole):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, tuple | list):
        for part in value:
            yield from leaves(part, *whole)
    else:
        yield value


def tensors(value: object) -> list[Tensor]:
    """Leaves out the weights' matrices, which are large and which no kernel writes."""
    return [x for x in leaves(value, Matrix) if isinstance(x, Tensor)]


class Expectation:
    """What a plain definition returns for some arguments, and what it writes to them."""

    def __init__(self, name: str, plain: Callable[[], object], arguments: object) -> None:
        """Runs `plain`, and undoes its writes."""
        self._name, self._num_defined_rows = name, None
        if name == "multiply_groups":  # With expert parallelism, its groups end before its rows do.
            self._num_defined_rows = int(tensors(arguments)[1][-1])
        self._arguments = [x for x in tensors(arguments) if x.numel() and 0 not in x.stride()]
        self._before = [x.clone() for x in self._arguments]
        try:
            self._results = [x.clone() for x in tensors(plain())]
            self._after = [x.clone() for x in self._arguments]
        finally:
            self.restore()

    def restore(self) -> None:
        for argument, before in zip(self._arguments, self._before, strict=True):
            argument.copy_(before)

    def difference(self, result: object, tolerance: float) -> str | None:
        """How another kernel's call differs, if it does."""
        results = tensors(result)
        if [x.shape for x in results] != [x.shape for x in self._results]:
            return "its results have other shapes"
        rows = slice(self._num_defined_rows)
        results, plain = ([x[rows] for x in each] for each in (results, self._results))
        pairs = map(partial(_pairs, self._name), results, plain)
        for got, expected in chain.from_iterable(pairs):
            allowed = len(got) // 100 if self._name in CHOOSERS else 0
            if (count := count_wrong_rows(got, expected, tolerance)) > allowed:
                return f"{count} rows of a result of shape {tuple(got.shape)} are wrong"
        for got, expected, before in zip(self._arguments, self._after, self._before, strict=True):
            written = (_bits(got) != _bits(before)) | (_bits(expected) != _bits(before))
            if not written.any():
                continue
            got, expected = (_bits(x)[written].view(x.dtype)[None] for x in (got, expected))
            if count_wrong_rows(got, expected, tolerance):
                return f"what it writes to an argument of shape {tuple(before.shape)} is wrong"
        return None


def count_wrong_rows(got: Tensor, expected: Tensor, tolerance: float) -> int:
    """A row is measured by its length and by its largest value. Integers must be equal."""
    if not got.numel():
        return 0
    got, expected = (x.reshape(len(x) if x.dim() > 1 else 1, -1) for x in (got, expected))
    if not (expected.is_floating_point() or expected.dtype in BYTE_TOLERANCES):
        return int((got != expected).any(1).sum())
    tolerance = max(tolerance, BYTE_TOLERANCES.get(expected.dtype, 0))
    got, expected = got.float(), expected.float()
    errors = (got - expected).masked_fill((got == expected) | (got.isnan() & expected.isnan()), 0)
    is_right = torch.ones(len(got), dtype=torch.bool, device=got.device)
    for order in (2, math.inf):
        sizes = torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0), order, 1)
        limits = tolerance * (sizes + sizes.median())
        is_right &= torch.linalg.vector_norm(errors, order, 1) <= limits
    return int((~is_right).sum())


def _bits(x: Tensor) -> Tensor:
    return x.view(_BITS[x.element_size()])


def _pairs(kernel: str, got: Tensor, expected: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Two kernels hold integers and floats in one result, which are compared apart."""
    if kernel == "route":
        (ids, weights), (plain_ids, plain_weights) = got.chunk(2, 1), expected.chunk(2, 1)
        return [(ids.int(), plain_ids.int()), (weights, plain_weights)]
    if kernel == "sample":
        reported = got.where(expected != 0, 0)  # Words that were not asked for are not written.
        # Less 1, since the logprob of a token that is certain has no digits to compare.
        logprobs, plain = (x[:, 2::2].view(torch.float32) - 1 for x in (reported, expected))
        ranks_and_ids = reported[:, 1::2], expected[:, 1::2]
        return [(got[:, :1], expected[:, :1]), ranks_and_ids, (logprobs, plain)]
    return [(got, expected)]
