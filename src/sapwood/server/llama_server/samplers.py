"""llama-server's names for the samplers and their settings."""

from dataclasses import replace
from typing import Any, NamedTuple

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.server.fields.bodies import Json
from sapwood.server.fields.llama_cpp_fields import RANDOM_SEED, note_unused


class _Sampler(NamedTuple):
    """One of llama.cpp's samplers, as `samplers` can list it or leave it out."""

    letter: str  # Its name where `samplers` is one string.
    off: dict[str, Any]  # The values of its fields that change nothing.


# In the order that they apply.
SAMPLERS = {
    "penalties": _Sampler(
        "e", {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    ),
    "dry": _Sampler("d", {"dry_multiplier": 0.0}),
    "top_n_sigma": _Sampler("s", {"top_n_sigma": -1.0}),
    "top_k": _Sampler("k", {"top_k": 0}),
    "typ_p": _Sampler("y", {"typical_p": 1.0}),
    "top_p": _Sampler("p", {"top_p": 1.0}),
    "min_p": _Sampler("m", {"min_p": 0.0}),
    "xtc": _Sampler("x", {"xtc_probability": 0.0}),
    "temperature": _Sampler("t", {"temperature": 1.0}),
}
OTHER_NAMES = {
    **{sampler.letter: name for name, sampler in SAMPLERS.items()},
    **dict.fromkeys(("typical_p", "typical", "typ"), "typ_p"),
    "nucleus": "top_p",
    "temp": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("typical_p", "repeat_last_n", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "stop"),
    *("ignore_eos", "min_keep"),
)
# The settings of features that are absent, which clients read all the same.
CONSTANT_SETTINGS = {
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "n_keep": 0,
    "n_discard": 0,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "grammar_lazy": False,
    "grammar_triggers": [],
    "preserved_tokens": [],
    "lora": [],
    "post_sampling_probs": False,
    "backend_sampling": False,
}


def with_samplers(params: SamplingParams, given: str | list[str]) -> SamplingParams:
    """Turns off the samplers that a request leaves out. Those that are on must be in order."""
    names = dict.fromkeys(OTHER_NAMES.get(x := name.replace("-", "_"), x) for name in given)
    if "adaptive_p" in names:
        raise RequestError("the adaptive_p sampler is not supported", "samplers")
    note_unused({"infill sampler": "infill" in names}, {"infill sampler": "it is not implemented"})
    off = {k: x for name in SAMPLERS.keys() - names for k, x in SAMPLERS[name].off.items()}
    params = replace(params, **off)
    active = [name for name in SAMPLERS if _is_on(name, params)]
    if [name for name in names if name in active] != active:
        raise RequestError(f"samplers must be in this order: {', '.join(SAMPLERS)}", "samplers")
    return params


def generation_settings(params: SamplingParams) -> Json:
    limit = -1 if params.max_tokens is None else params.max_tokens
    return {
        **{name: getattr(params, name) for name in SAME_NAMES},
        **CONSTANT_SETTINGS,
        "seed": RANDOM_SEED if params.seed is None else params.seed,
        "repeat_penalty": params.repetition_penalty,
        "max_tokens": limit,
        "n_predict": limit,
        "n_probs": params.logprobs or 0,
        "samplers": list(SAMPLERS),
    }


def _is_on(name: str, params: SamplingParams) -> bool:
    if name == "top_n_sigma":
        return params.top_n_sigma > 0
    return any(getattr(params, field) != off for field, off in SAMPLERS[name].off.items())
