"""The sampler's programs, each for a block of logits. `sample_packing.py` describes their words."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sapwood.backends.jax.target import pad_to
from sapwood.backends.sample_packing import OUTPUT_COUNT
from sapwood.core.sampling_params import MAX_LOGPROBS

LARGEST = float(np.finfo(np.float32).max)


def clear_rows(table: Array, rows: Array) -> Array:
    return table.at[rows].set(0, mode="drop")


def add_at(table: Array, cells: Array, amounts: Array) -> Array:
    return table.at[cells[:, 0], cells[:, 1]].add(amounts, mode="drop")


def adjust(
    logits: Array, masks: Array, counts: Array, parameters: Array, records: Array, drafts: Array
) -> Array:
    """Applies the penalties, and gives minus infinity to each token that a mask drops."""
    repetition, frequency, presence = parameters.T[4:, :, None]
    own = jnp.where(records[:, 2:3] < 0, 0, counts[records[:, 2]])
    own = own.at[jnp.arange(len(own))[:, None], drafts].add(OUTPUT_COUNT, mode="drop")
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(own > 0, repeated.clip(-LARGEST, LARGEST), logits)
    logits = logits - frequency * (own // OUTPUT_COUNT) - presence * (own >= OUTPUT_COUNT)
    words = jnp.where(records[:, :2, None] < 0, -1, masks[records[:, :2]])
    bits = ((words[:, 0] & words[:, 1])[..., None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(bits), -1)[:, : logits.shape[1]], logits, -np.inf)


def apply_filters(logits: Array, filters: Array) -> Array:
    """llama.cpp's chain. `filters` has a `Filters` for each row, whose defaults drop nothing."""
    top_n_sigma, top_k, typical_p, top_p, min_p, xtc_threshold, min_keep = filters.T[..., None]

    def narrow(is_kept: Array, is_wanted: Array) -> Array:
        return is_kept & (is_wanted | jnp.less_equal(is_kept.cumsum(1), min_keep))

    def take(x: Array, order: Array) -> Array:
        return jnp.take_along_axis(x, order, 1)

    def put_back(x: Array, order: Array) -> Array:
        return jnp.put_along_axis(x, order, x, 1, inplace=False)

    ids = (-logits).argsort(1)
    values = take(logits, ids)
    gaps, is_kept = values - values[:, :1], values > -np.inf
    deviation = values.std(1, keepdims=True, where=is_kept)
    is_kept &= (top_n_sigma <= 0) | (gaps >= -top_n_sigma * deviation)
    is_kept &= (top_k <= 0) | (is_kept.cumsum(1) <= top_k)
    weights = jnp.where(is_kept, jnp.exp(gaps), 0)

    # The typical tokens, whose surprise is near the entropy, are those near the mean logit.
    mean = _total(weights * jnp.where(is_kept, gaps, 0)) / _total(weights)
    order = jnp.abs(gaps - mean).argsort(1)
    is_typical = (typical_p >= 1) | (_before(take(weights, order)) <= typical_p * _total(weights))
    is_kept = put_back(narrow(take(is_kept, order), is_typical), order)

    weights *= is_kept
    is_kept = narrow(is_kept, (top_p >= 1) | (_before(weights) < top_p * _total(weights)))
    top = jnp.where(is_kept, gaps, -np.inf).max(1, keepdims=True)
    is_kept = narrow(is_kept, gaps >= top + jnp.log(min_p))

    weights *= is_kept
    is_likely = is_kept & (weights >= xtc_threshold * _total(weights))
    is_dropped = is_likely & (is_likely.cumsum(1) < _total(is_likely))
    is_kept &= ~is_dropped | (_total(is_kept) - _total(is_dropped) < min_keep)
    return jnp.where(put_back(is_kept, ids), logits, -np.inf)


def choose(
    logits: Array, adjusted: Array, samples: Array, parameters: Array, last: Array, first_row: Array
) -> tuple[Array, Array]:
    """Chooses from `adjusted`, and reports on `logits`. Also puts the token ids in `last`."""
    given, temperature = samples[:, 1], parameters[:, 0]
    is_drawn = (given < 0) & (temperature > 0)
    greedy = adjusted.argmax(1)
    drawn = lax.cond(is_drawn.any(), _draw, lambda *_: greedy, adjusted, samples, parameters)
    ids = jnp.where(_has_choice(adjusted), jnp.where(is_drawn, drawn, greedy), -1)
    ids = jnp.where(_has_choice(logits), jnp.where(given < 0, ids, given), -1)
    blank = jnp.zeros((len(ids), 2 + 2 * MAX_LOGPROBS), np.int32)
    report = lax.cond((samples[:, 2] >= 0).any(), _report, lambda *_: blank, logits, ids)
    # A sample that failed gives -1. Its request ends, but may have one more step in flight.
    last = lax.dynamic_update_slice_in_dim(last, ids.clip(min=0), first_row, 0)
    return jnp.concatenate([ids[:, None], report], 1), last


def _draw(logits: Array, samples: Array, parameters: Array) -> Array:
    temperature, min_p, top_p, top_k = parameters.T[:4, :, None]
    weights = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature)
    weights = jnp.where(weights < min_p, 0, weights)
    weights = _keep_largest(weights, jnp.ones_like(weights), top_k, top_k > 0)
    weights = _keep_largest(weights, weights, top_p * _total(weights), top_p < 1)

    # The CPU backend's noise, so that a seed means the same on every device.
    low, high = samples.view(np.uint32).T[3:, :, None]
    hashes = _scramble(_scramble(jnp.arange(logits.shape[1], dtype=np.uint32) ^ low) + high)
    uniform = (((hashes >> 1).astype(np.float32) + 0.5) * 2**-31).clip(max=1 - 2**-24)
    return (weights / -jnp.log1p(-uniform)).argmax(1)


def _keep_largest(weights: Array, sizes: Array, wanted: Array, applies: Array) -> Array:
    """Keeps the fewest of the largest weights whose `sizes` add up to `wanted`, and their ties.

    It finds the least such weight bit by bit, since a TPU is slow at sorting.
    """
    bits = weights.view(np.int32)

    def try_bit(index: Array, least: Array) -> Array:
        trial = least | (1 << 29) >> index
        return jnp.where(_total(jnp.where(bits >= trial, sizes, 0)) >= wanted, trial, least)

    least = lax.fori_loop(0, 30 * applies.any(), try_bit, jnp.zeros(wanted.shape, np.int32))
    return jnp.where(applies & (bits < least) & (weights < 1), 0, weights)


def _report(logits: Array, ids: Array) -> Array:
    """Each row's rank and logprob, and then (token id, logprob) pairs. Floats keep their bits."""
    logprobs, count = jax.nn.log_softmax(logits).view(np.int32), len(logits)
    best = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))[1]
    ranks = 1 + _total(logits > jnp.take_along_axis(logits, ids[:, None], 1))
    own = jnp.take_along_axis(logprobs, jnp.concatenate([ids[:, None], best], 1), 1)
    pairs = jnp.stack([jnp.concatenate([ranks, best], 1), own], 2)
    return pad_to(pairs, count, 1 + MAX_LOGPROBS).reshape(count, -1)


def _has_choice(logits: Array) -> Array:
    return jnp.isfinite(logits.max(1)) & ~jnp.isnan(logits).any(1)


def _scramble(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _total(x: Array) -> Array:
    return x.sum(1, keepdims=True)


def _before(x: Array) -> Array:
    return jnp.cumulative_sum(x, axis=1, include_initial=True)[:, :-1]
