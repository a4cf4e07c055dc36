"""Each kernel in plain PyTorch: the definition that the Triton ones are tested against."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sapwood.backends.gpu.adapters import StackedLora
from sapwood.backends.gpu.inputs import BatchInputs
from sapwood.backends.gpu.kernels import plain_recurrent
from sapwood.backends.gpu.kernels.plain_recurrent import DeltaRule
from sapwood.backends.gpu.matrix import Matrix
from sapwood.backends.gpu.pages import LayerCache, LayerState
from sapwood.backends.packing import PAGE_TOKENS
from sapwood.core.ops import Activation
from sapwood.core.sampling_params import MAX_LOGPROBS

# A row of results: token id, rank, logprob, then (token id, logprob) pairs. Floats keep their bits.
RESULT_WORDS = 3 + 2 * MAX_LOGPROBS
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class RopeTable(NamedTuple):
    """A `Rope` on the device."""

    inverse_frequencies: Tensor
    magnitude: float


class SamplingSettings(NamedTuple):
    """A row for each sample."""

    # given token, number of logprobs, top_k, and the low and high halves of the noise key
    integers: Tensor
    floats: Tensor  # temperature, min_p, top_p


class PlainKernels:
    """The kernels of `--backend torch`."""

    can_capture = False  # Attention and sampling read tensors on the host.

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return x @ matrix.expanded(x.dtype).T

    def multiply_groups(self, x: Tensor, matrices: Matrix, counts: Tensor) -> Tensor:
        """The next counts[i] rows meet the ith of some stacked matrices."""
        stack = matrices.expanded(x.dtype).view(len(counts), -1, matrices.num_columns)
        groups = x.split_with_sizes(counts.tolist())
        return torch.cat([rows @ matrix.T for rows, matrix in zip(groups, stack, strict=True)])

    def add_lora(self, x: Tensor, out: Tensor, lora: StackedLora, tiles: Tensor) -> None:
        """Adds to each row of `out` its own adapter's LoRA product."""
        for slot, *padded in tiles.tolist():
            if rows := [row for row in padded if row >= 0]:
                out[rows] += x[rows] @ lora.a[slot].T @ lora.b[slot]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        parts = x.float().reshape(len(x), -1, len(weight))
        scales = (parts.square().mean(-1, keepdim=True) + eps).rsqrt()
        return (parts * scales * weight).flatten(1).to(x.dtype)

    def add_norm(self, a: Tensor, b: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        return (total := a + b), self.rms_norm(total, weight, eps)

    def activate(self, kind: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
        x = ACTIVATIONS[kind](gate.float())
        return (x if up is None else x * up).to(gate.dtype)

    def rope_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: RopeTable | None,
        cache: LayerCache,
        inputs: BatchInputs,
    ) -> Tensor:
        """Applies RoPE, writes keys and values to the cache, and returns the queries."""
        if rope is not None:
            q, k = rotate(q, rope, inputs.positions), rotate(k, rope, inputs.positions)
        k, v = (x.reshape(len(x), -1, cache.cells.shape[-1]) for x in (k, v))
        real = inputs.slots >= 0
        slots, pairs = inputs.slots[real], torch.stack([k.float(), v.float()], 1)[real]
        pages, offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        if cache.scales is not None:
            cache.scales[pages, :, :, offsets] = scales = pairs.abs().amax(-1) / 127
            pairs = (pairs / scales.clamp(min=1e-30)[..., None] + 0.5).floor()
        cache.cells[pages, :, :, offsets] = pairs.to(cache.cells.dtype)
        return q.to(v.dtype)

    def attend(
        self,
        q: Tensor,
        cache: LayerCache,
        inputs: BatchInputs,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Each row reads all of its keys, shared or not."""
        num_kv_heads, dim = cache.cells.shape[2], cache.cells.shape[4]
        out = torch.zeros_like(q)
        for first_row, count, table, _, end, _ in inputs.tiles.tolist():
            if count == 0:
                continue
            rows = slice(first_row, first_row + count)
            # The pages behind the window may be gone, so zeros stand in for them.
            oldest = int(inputs.positions[first_row]) - window + 1 if window else 0
            num_behind = max(0, oldest) // PAGE_TOKENS
            page_ids = inputs.page_ids[table + num_behind : table + math.ceil(end / PAGE_TOKENS)]
            pages = cache.cells[page_ids].float()
            pages *= 1 if cache.scales is None else cache.scales[page_ids][..., None]
            pages = torch.cat([pages.new_zeros(num_behind, *pages.shape[1:]), pages])
            keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :end]
            queries = q[rows].float().view(count, num_kv_heads, -1, dim)
            scores = torch.einsum("thgd,hkd->hgtk", queries, keys) * scale
            scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
            positions = torch.arange(end, device=q.device)
            distances = inputs.positions[rows, None] - positions
            hidden = (positions > inputs.reaches[rows, None]) | (distances >= (window or end))
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            out[rows] = torch.einsum("hgtk,hkd->thgd", weights, values).flatten(1)
        return out

    def causal_conv(
        self, x: Tensor, weight: Tensor, state: LayerState, inputs: BatchInputs
    ) -> Tensor:
        return plain_recurrent.causal_conv(x, weight, state, inputs)

    def gated_delta_rule(
        self, tensors: Sequence[Tensor], rule: DeltaRule, state: LayerState, inputs: BatchInputs
    ) -> Tensor:
        """`tensors` are q, k, v, a and b."""
        return plain_recurrent.gated_delta_rule(tensors, rule, state, inputs)

    def sample(self, logits: Tensor, adjusted: Tensor, settings: SamplingSettings) -> Tensor:
        """Chooses from `adjusted`, and reports on `logits`: [row, RESULT_WORDS]."""
        results = logits.new_zeros(len(logits), RESULT_WORDS, dtype=torch.int32)
        rows = zip(settings.integers.tolist(), settings.floats.tolist(), strict=True)
        for i, ((token_id, num_logprobs, top_k, *key), floats) in enumerate(rows):
            if not logits[i].max().isfinite():
                token_id = -1
            elif token_id < 0:
                token_id = _choose(adjusted[i], key, top_k, *floats)
            results[i, 0] = token_id
            if token_id >= 0 and num_logprobs >= 0:
                logprobs = logits[i].log_softmax(0).view(torch.int32)
                best = logits[i].argsort(descending=True, stable=True)[:num_logprobs]
                results[i, 1] = 1 + (logits[i] > logits[i, token_id]).sum()
                results[i, 2] = logprobs[token_id]
                results[i, 3 : 3 + 2 * len(best)] = torch.stack([best, logprobs[best]], 1).flatten()
        return results


def rotate(x: Tensor, rope: RopeTable, positions: Tensor) -> Tensor:
    """RoPE, in FP32."""
    angles = positions[:, None, None] * rope.inverse_frequencies
    magnitudes = torch.where(rope.inverse_frequencies == 0, 1, rope.magnitude)
    cos, sin = angles.cos() * magnitudes, angles.sin() * rope.magnitude
    a, b = x.float().reshape(len(x), -1, 2 * len(magnitudes)).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)


def _choose(
    logits: Tensor, key: list[int], top_k: int, temperature: float, min_p: float, top_p: float
) -> int:
    if not (top := logits.max()).isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - top) / temperature).exp()
    weights[weights < min_p] = 0
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if top_p < 1:
        ordered = weights.double().sort(descending=True).values
        num_kept = (ordered.cumsum(0) - ordered < top_p * ordered.sum()).sum().clamp(min=1)
        weights[weights < ordered[num_kept - 1]] = 0

    # The CPU backend's noise, so that a seed means the same on every device.
    ids = torch.arange(len(weights), device=weights.device)
    hashes = _scramble(_scramble(ids ^ key[0]) + key[1])
    uniform = (((hashes >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return int((weights / -(-uniform).log1p()).argmax())


def _scramble(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
