"""Dense MLPs."""

from dataclasses import dataclass

from sapwood.core.errors import LoadError
from sapwood.core.ops import Node, Ops
from sapwood.core.ops.products import Activation, Mlp, MlpActivation
from sapwood.models.config import Config
from sapwood.models.layers.linear import in_column_order, rows_of, share_columns, split
from sapwood.models.scope import Scope

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu2": "relu2",
}
GATED_NAMES = ("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = ("w1", "w3", "w2")


@dataclass(frozen=True)
class DenseMlp:
    """`ops.mlp`, for weights whose columns may be in another order, as GPTQ can leave them."""

    weights: Mlp

    def __call__(self, ops: Ops, x: Node) -> Node:
        gate, up, down, activation = self.weights
        if up and not share_columns([gate, up]):
            raise LoadError(f"{gate.weight.name} and {up.weight.name} differ in column order")
        if (order := down.weight.columns) is not None:
            gate, up = rows_of(gate, order), up and rows_of(up, order)
        return ops.mlp(in_column_order(ops, x, gate), Mlp(gate, up, down, activation))


def read_activation(config: Config, key: str = "hidden_act") -> Activation:
    if (name := str(config.get(key, "silu"))) not in ACTIVATIONS:
        raise config.invalid(key, f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def read_gated_mlp(
    scope: Scope,
    size: str | int = "intermediate_size",
    *,
    names: tuple[str, str, str] = GATED_NAMES,
    activation_key: str = "hidden_act",
    bias_key: str = "mlp_bias",
    activation: MlpActivation | None = None,
) -> DenseMlp:
    """down(activation(gate(x)) * up(x)). `size` is the intermediate size, or its config key."""
    config, width = scope.config, scope.width
    hidden, biased = _size(config, size), bool(config.get(bias_key))
    gate, up = (scope.linear(name, hidden, width, biased) for name in names[:2])
    down = scope.linear(names[2], width, hidden, biased)
    return DenseMlp(Mlp(gate, up, down, activation or read_activation(config, activation_key)))


def read_stacked_mlp(
    scope: Scope,
    gate_up_name: str,
    down_name: str,
    size: str | int = "intermediate_size",
    *,
    biased: bool = False,
    activation_key: str = "hidden_act",
) -> DenseMlp:
    """A gated MLP whose checkpoint has the gate's rows and then `up`'s in one matrix."""
    hidden = _size(scope.config, size)
    gate, up = split(scope.linear(gate_up_name, 2 * hidden, scope.width, biased), hidden, hidden)
    down = scope.linear(down_name, scope.width, hidden, biased)
    return DenseMlp(Mlp(gate, up, down, read_activation(scope.config, activation_key)))


def read_plain_mlp(
    scope: Scope,
    up_name: str,
    down_name: str,
    *,
    biased: bool,
    size: str | int = "intermediate_size",
    activation_key: str = "hidden_act",
) -> DenseMlp:
    """down(activation(up(x)))"""
    hidden = _size(scope.config, size)
    up = scope.linear(up_name, hidden, scope.width, biased)
    down = scope.linear(down_name, scope.width, hidden, biased)
    return DenseMlp(Mlp(up, None, down, read_activation(scope.config, activation_key)))


def _size(config: Config, size: str | int) -> int:
    return config.size(size) if isinstance(size, str) else size
