"""RoPE frequencies and their scalings. All are fixed at start-up, whatever a sequence's length."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.core.errors import LoadError
from sapwood.core.ops import Node, Ops
from sapwood.core.ops.rope import Rope
from sapwood.core.weight import Indices
from sapwood.models.config import Config

Doubles = NDArray[np.float64]
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")
STILL_DIVISOR = 1e29  # GGUF divides the frequency of a pair that must not turn by more than this.


class ProportionalRope(Rope):
    """Its checkpoint pairs the halves of a whole head, though only the first pairs turn."""


class PositionScale(NamedTuple):
    """Llama 4's scaling of queries, which grows with each `period` tokens of position."""

    beta: float
    period: int

    def __call__(self, ops: Ops, q: Node) -> Node:
        return ops.scale_by_position(q, self.beta, self.period)


def read_rope(
    config: Config, head_dim: int, *, may_be_partial: bool = False, layer_type: str | None = None
) -> tuple[Rope, int]:
    """The rotation, and the context length that it gives the model.

    Where RoPE differs between `full_attention` and `sliding_attention`, `layer_type` names one.
    """
    config = _for_layer_type(config, layer_type) if layer_type else config
    settings, kind = _read_settings(config)
    is_proportional, num_pairs = kind == "proportional", head_dim // 2
    share = settings.number("partial_rotary_factor", 1)
    if head_dim % 2 or share > 1 or (share < 1 and not (may_be_partial or is_proportional)):
        raise LoadError(
            "RoPE over part of a head (partial_rotary_factor, or GGUF's rope.dimension_count) "
            "is not supported here"
        )
    num_turning = int(head_dim * share + 1e-6) // 2
    head_dim = head_dim if is_proportional else 2 * num_turning

    theta = read_theta(config)
    context = config.size("max_position_embeddings")
    frequencies: Doubles = theta ** -(np.arange(0, 2 * num_turning, 2, dtype=np.float64) / head_dim)
    magnitude = 1.0
    if stored := config.get("rope_divisors"):  # How GGUF stores Llama 3's and proportional RoPE.
        if (divisors := np.array(stored, np.float64)).shape != frequencies.shape:
            raise LoadError("tensor rope_freqs.weight does not match the size of a head")
        frequencies = np.where(divisors > STILL_DIVISOR, 0, frequencies / divisors)
        is_proportional |= not frequencies.all()

    if kind == "linear":
        frequencies = frequencies / settings.number("factor")
        context = max(context, int(context * settings.number("factor")))
    elif kind == "proportional":
        frequencies = frequencies / settings.number("factor", 1)
    elif kind == "llama3":
        shares = _llama3(frequencies, _original_context(config, settings, context), settings)
        frequencies = _blend(frequencies, settings.number("factor"), shares)
    elif kind == "yarn" and not settings.get("long_factor"):
        original = _original_context(config, settings, context)
        factor = settings.number("factor", context / original)
        frequencies = _blend(frequencies, factor, _yarn(head_dim, theta, original, settings))
        magnitude = _yarn_magnitude(factor, settings)
        context = max(context, int(original * factor))
    elif kind in ("longrope", "su", "yarn"):  # Phi-3 has used each of these names.
        frequencies, magnitude = _longrope(frequencies, context, config, settings)
    elif kind != "default":
        raise LoadError(
            f"RoPE scaling {kind!r} is not one of linear, llama3, yarn, longrope and proportional"
        )
    magnitude *= config.number("rope_magnitude", 1)  # GGUF's rope.scaling.attn_factor.
    frequencies = np.pad(frequencies, (0, num_pairs - len(frequencies)))
    rope_class = ProportionalRope if is_proportional else Rope
    return rope_class(tuple(frequencies.tolist()), magnitude), context


def read_theta(config: Config) -> float:
    return _read_settings(config)[0].number("rope_theta", 10_000)


def read_position_scale(config: Config) -> PositionScale | None:
    key, (settings, _) = "llama_4_scaling_beta", _read_settings(config)
    config.read_keys.add(key)
    beta = settings.optional_number(key)
    return PositionScale(beta, _original_context(config, settings, None)) if beta else None


def yarn_score_scale(config: Config) -> float:
    """The factor by which DeepSeek's YaRN scales whole scores, beyond the pairs that RoPE turns."""
    settings, kind = _read_settings(config)
    strength = settings.optional_number("mscale_all_dim") if kind != "default" else None
    return _growth(settings.number("factor"), strength) ** 2 if strength else 1.0


def rope_order(rope: Rope, is_interleaved: bool, num_rows: int) -> Indices:
    """`Rope` pairs the halves of a whole head. A checkpoint may rotate only a head's first
    dimensions, and may pair neighbours. This order of Q's and K's rows suits either to `Rope`:

        stored, partial      a a b b . . . .     where the a's are paired with the b's
        stored, interleaved  a b a b . . . .
        reordered            a a . . b b . .
    """
    head_dim = 2 * len(rope.inverse_frequencies)
    rotated, rest = np.split(np.arange(head_dim), [num_paired(rope)])
    pairs = rotated.reshape(-1, 2).T if is_interleaved else rotated.reshape(2, -1)
    head = np.hstack([pairs, rest.reshape(2, len(rest) // 2)]).ravel()
    return (np.arange(0, num_rows, head_dim)[:, None] + head).ravel()


def num_paired(rope: Rope) -> int:
    """How many of a head's first dimensions the checkpoint pairs with each other."""
    return 2 * sum(x != 0 or isinstance(rope, ProportionalRope) for x in rope.inverse_frequencies)


def _read_settings(config: Config) -> tuple[Config, str]:
    """The config with RoPE's section laid over it, and the kind of scaling."""
    # transformers 5 writes rope_parameters; earlier versions, rope_theta and rope_scaling.
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    if any(isinstance(value, dict) for value in (newer | older).values()):
        raise config.invalid(
            "rope_scaling" if older else "rope_parameters", "one RoPE for all layers"
        )
    if older:  # It replaces the scaling, but not the rotation that is scaled.
        newer = {k: v for k, v in newer.items() if k in UNSCALED_KEYS}
    named = Config(older or newer)
    kind = named.get("rope_type", named.get("type", "default"))
    return Config({**config.values, **newer, **older}), kind


def _for_layer_type(config: Config, layer_type: str) -> Config:
    """A config with one RoPE. A scaling that names no type of layer is full attention's alone."""
    stored, is_sliding = config.section("rope_parameters"), layer_type == "sliding_attention"
    values = dict(config.values)
    if any(isinstance(value, dict) for value in stored.values()):
        values["rope_parameters"] = Config(stored).section(layer_type)
    elif is_sliding:
        values |= {key: stored[key] for key in UNSCALED_KEYS if key in stored}
        values["rope_parameters"] = None
    if is_sliding:
        values |= dict.fromkeys(("rope_scaling", "rope_divisors", "rope_magnitude"))
        values["rope_theta"] = config.get("rope_local_base_freq", values.get("rope_theta"))
    return Config(values)


def _original_context(config: Config, settings: Config, default: int | None) -> int:
    """The context before scaling. As in transformers, a key outside RoPE's section wins."""
    key = "original_max_position_embeddings"
    value = config.get(key, settings.get(key, default))
    is_whole = type(value) is float and value.is_integer()
    return Config({key: int(value) if is_whole else value}).size(key, least=2)


def _longrope(
    frequencies: Doubles, context: int, config: Config, settings: Config
) -> tuple[Doubles, float]:
    """LongRoPE's short factors are used only if no request can pass the original context."""
    original = _original_context(config, settings, None)
    key = "long_factor" if settings.size("max_model_len", context) > original else "short_factor"
    factors = settings.get(key)
    if not isinstance(factors, list) or len(factors) != len(frequencies):
        raise settings.invalid(key, f"{len(frequencies)} numbers")
    growth = math.log(max(1, settings.number("factor", context / original)), original)
    divisors = np.array([Config({key: factor}).number(key) for factor in factors])
    return frequencies / divisors, settings.number("attention_factor", math.sqrt(1 + growth))


def _blend(frequencies: Doubles, factor: float, share_scaled: Doubles) -> Doubles:
    share = np.clip(share_scaled, 0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(frequencies: Doubles, original: int, settings: Config) -> Doubles:
    """How far Llama 3 scales each frequency: fully, if it turns few times in the context."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = frequencies * original / math.tau
    return (high - turns) / max(high - low, 1e-9)


def _yarn(head_dim: int, theta: float, original: int, settings: Config) -> Doubles:
    """How far YaRN scales each frequency: a ramp that is linear in the dimension's index."""
    if theta <= 1:
        raise settings.invalid("rope_theta", "more than 1")

    def index_turning(times: float) -> float:
        return head_dim / 2 * math.log(original / (times * math.tau), theta)

    first = index_turning(settings.number("beta_fast", 32))
    last = index_turning(settings.number("beta_slow", 1))
    if settings.values.get("truncate", True):  # transformers takes a null for false.
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return (np.arange(head_dim // 2, dtype=np.float64) - first) / (last - first or 0.001)


def _yarn_magnitude(factor: float, settings: Config) -> float:
    growth = partial(_growth, factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        default = growth(settings.number("mscale")) / growth(settings.number("mscale_all_dim"))
    else:
        default = growth(1)
    # attention_factor is transformers' key for the whole; attn_factor is vLLM's for a multiplier.
    return settings.number("attention_factor", default * settings.number("attn_factor", 1))


def _growth(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
