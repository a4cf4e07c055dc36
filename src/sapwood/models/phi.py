"""Phi-3 and Phi-4, which stack their projections, and may turn only the first part of a head."""

import numpy as np

from sapwood.core.ops import Linear, Mlp, Rope
from sapwood.models.base import rows_of, split
from sapwood.models.relatives import Mistral
from sapwood.models.rope import read_rope


class Phi3(Mistral):
    defaults = {"rms_norm_eps": 1e-5}

    def read_rope(self) -> tuple[Rope, int]:
        return read_rope(self.config, self.head_dim, may_be_partial=True)

    def read_qkv(self, name: str, q_width: int, kv_width: int) -> list[Linear]:
        stacked = self.read_linear(f"{name}.qkv_proj", q_width + 2 * kv_width, self.width)
        q, k, v = split(stacked, q_width, kv_width, kv_width)
        # RoPE pairs the halves of a whole head, so each half gets its share of what stays still.
        num_turning = 2 * int(np.count_nonzero(self.rope.inverse_frequencies))
        parts = np.split(np.arange(self.head_dim), [num_turning])
        head = np.hstack([part.reshape(2, len(part) // 2) for part in parts]).ravel()
        orders = (np.arange(0, n, self.head_dim)[:, None] + head for n in (q_width, kv_width))
        return [*(rows_of(x, order.ravel()) for x, order in zip((q, k), orders, strict=True)), v]

    def read_mlp(self, index: int) -> Mlp:
        name, hidden = f"model.layers.{index}.mlp", self.config.size("intermediate_size")
        stacked = self.read_linear(f"{name}.gate_up_proj", 2 * hidden, self.width)
        gate, up = split(stacked, hidden, hidden)
        return Mlp(
            gate, up, self.read_linear(f"{name}.down_proj", self.width, hidden), self.activation
        )
