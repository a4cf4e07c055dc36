"""RMS norms and layer norms."""

from collections.abc import Callable
from dataclasses import dataclass

from sapwood.core.ops import Node, Ops
from sapwood.core.weight import Weight
from sapwood.models.scope import Scope


@dataclass(frozen=True)
class RmsNorm:
    """Normalises each run of len(weight) values: the whole row, or each head."""

    weight: Weight
    eps: float

    def __call__(self, ops: Ops, x: Node) -> Node:
        return ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Weight
    bias: Weight
    eps: float

    def __call__(self, ops: Ops, x: Node) -> Node:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


Norm = RmsNorm | LayerNorm
NormReader = Callable[[Scope], Norm]


def read_rms_norm(scope: Scope, size: int | None = None) -> RmsNorm:
    """`size` is the hidden size unless it is given."""
    weight = scope.take("weight", size or scope.width)
    return RmsNorm(weight, scope.config.number("rms_norm_eps", 1e-6))


def read_zero_centered_norm(scope: Scope, size: int | None = None) -> RmsNorm:
    """An RMS norm that multiplies by 1 + weight. llama.cpp's converter has added the 1 already."""
    norm = read_rms_norm(scope, size)
    if scope.config.get("is_gguf"):
        return norm
    return RmsNorm(Weight.of(norm.weight.name, 1 + norm.weight.floats()), norm.eps)


def read_layer_norm(scope: Scope, size: int | None = None, eps: float | None = None) -> LayerNorm:
    size, eps = size or scope.width, eps or scope.config.number("layer_norm_eps")
    return LayerNorm(scope.take("weight", size), scope.take("bias", size), eps)
