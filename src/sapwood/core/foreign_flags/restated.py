"""Flags and values that Sapwood honours under other names. Each gives the options that it means."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.core.errors import LoadError
from sapwood.core.sampling_params import REPEAT_LAST_N

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

_SAMPLING_FLAGS = {
    **{name: name for name in ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    **{name: name for name in ("temperature", "typical_p", "top_n_sigma", "xtc_probability")},
    **{name: name for name in ("xtc_threshold", "dry_multiplier", "dry_base")},
    **{name: name for name in ("dry_allowed_length", "dry_penalty_last_n", "repeat_last_n")},
    **{"temp": "temperature", "repeat_penalty": "repetition_penalty", "typical": "typical_p"},
    **{"top_nsigma": "top_n_sigma", "n_predict": "max_tokens", "predict": "max_tokens"},
}
_SIXTEEN_BITS = ("f16", "bf16", "float16", "bfloat16")
_EXPERT_SIZES = ("ep", "ep_size", "expert_parallel_size")
_OFF = ("off", "false", "0")
_POOLINGS = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
# Our options, with values of theirs that mean one of ours.
_VALUES: dict[str, Mapping[str, str | None]] = {
    "kv_cache_dtype": dict.fromkeys(_SIXTEEN_BITS, "auto") | {"fp8_ds_mla": "fp8"},
    "load_format": dict.fromkeys(
        ("hf", "mistral", "fastsafetensors", "runai_streamer", "instanttensor"), "auto"
    ),
    "quantization": dict.fromkeys(("moe_wna16", "None")),  # They only choose kernels.
    "device": {"none": "cpu", "CUDA0": "cuda", "ROCm0": "cuda"},
    "reasoning_parser": {"qwen3-thinking": "deepseek_r1"},
    "generation_config": {"openai": "vllm", "model": "auto"},
    "runner": dict.fromkeys(("embed", "embedding", "score"), "pooling") | {"none": "auto"},
    "distributed_executor_backend": {"uni": "mp"},
    "max_model_len": {"0": "auto"},
    "max_loaded_models": {"0": None},
    **{name: {"-1": None} for name in ("threads", "seed", "reasoning_budget")},
}


def json_value(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given


def _choose(given: Any, meanings: Mapping[str, Any]) -> Any:
    if (text := str(given).lower()) not in meanings:
        raise ValueError(f"only {', '.join(meanings)} are supported")
    return meanings[text]


def _sampling_default(name: str, given: Any) -> Settings:
    value = float(given) if isinstance(given, str) else given
    if name in ("max_tokens", "top_n_sigma") and value < 0:  # Off, or no limit.
        return {}
    return {"override_generation_config": {name: int(value) if value % 1 == 0 else value}}


def _unescaped(texts: list[str]) -> list[str]:
    return [text.replace("\\n", "\n").replace("\\t", "\t") for text in texts]


def _sequence_breakers(given: list[str]) -> Settings:
    breakers = [] if given == ["none"] else _unescaped(given)
    return {"override_generation_config": {"dry_sequence_breakers": breakers}}


def _structured_outputs(given: Any) -> Settings:
    settings = dict(json_value(given))
    if settings.pop("backend", None):
        logger.warning("a backend for grammars has no effect: they always use llguidance")
    if others := settings.keys() - {"reasoning_parser"}:
        raise ValueError(f"{min(others)} is not supported")
    return settings


def _rope(**settings: Any) -> Settings:
    return {"hf_overrides": {"rope_scaling": settings}}


def _rope_scaling(given: Any) -> Settings:
    """vLLM's flag of this name takes an object, and llama-server's the name of a method."""
    if given in ("none", "linear", "yarn"):
        return _rope(rope_type="default" if given == "none" else given)
    return _rope(**json_value(given))


def _cache_type(given: str) -> Settings:
    if given in ("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"):
        logger.warning("there is no KV cache of %s: it takes 8 bits, as q8_0", given)
        given = "q8_0"
    elif given == "f32":
        logger.warning("there is no KV cache of f32: it takes 16 bits")
    is_plain = given in (*_SIXTEEN_BITS, "f32")
    return {} if is_plain else {"kv_cache_dtype": "fp8_e4m3" if given == "f8_e4m3" else given}


def _pooling(given: Any) -> Settings:
    if given == "rank":
        logger.warning("--pooling rank has no effect: a model's files say whether it reranks")
        return {}
    return {"hf_overrides": {"pooling_mode": _choose(given, _POOLINGS)}}


def _pooler_config(given: Any) -> Settings:
    settings = dict(json_value(given))
    if others := settings.keys() - {"pooling_type", "seq_pooling_type"}:
        raise ValueError(f"{min(others)} is not supported: it follows the model's files")
    return _pooling(settings.popitem()[1]) if settings else {}


def _speculation(**settings: Any) -> Settings:
    return {"speculative_config": settings}


def _speculation_types(given: str) -> Settings:
    """llama-server takes a list. One method runs here, and a draft model or head goes first."""
    first, *others = sorted(given.split(","))
    if others:
        logger.warning("--spec-type %s has no effect beside %s", ",".join(others), first)
    method = re.sub(r"^ngram-.*", "ngram", first).removeprefix("draft-")
    return _speculation(method={"none": "off", "simple": "draft_model"}.get(method, method))


def _template_variables(**variables: Any) -> Settings:
    return {"default_chat_template_kwargs": variables}


def _reasoning(given: Any) -> Settings:
    is_on = _choose(given, {"on": True, "off": False, "auto": None, "true": True, "false": False})
    return {} if is_on is None else _template_variables(enable_thinking=is_on)


def _reasoning_effort(given: str) -> Settings:
    return {} if given == "default" else _template_variables(reasoning_effort=given)


def _reasoning_preserved(is_on: bool) -> Settings:
    opposites = ("clear_thinking", "truncate_history_thinking", "drop_thinking")
    return _template_variables(preserve_thinking=is_on, **dict.fromkeys(opposites, not is_on))


def _keys_in(path: str) -> Settings:
    lines = Path(path).read_text("utf-8-sig").splitlines()
    keys = [key for line in lines if not line.lstrip().startswith("#") for key in line.split()]
    return {"api_key": keys or [""]}  # A file with no key must not leave the server open.


def _set_variable(name: str, given: Any) -> Settings:
    """For what huggingface_hub reads from the environment."""
    if given:
        os.environ[name] = str(given)
    return {}


def _switch(**settings: Any) -> Callable[[Any], Settings]:
    return lambda is_on: settings if is_on else {}


def _each(entries: str, meaning: Callable[[Any], Settings]) -> dict[str, Callable[[Any], Settings]]:
    return dict.fromkeys(entries.split(), meaning)


RESTATED: dict[str, Callable[[Any], Settings]] = {
    # The model.
    "offline": partial(_set_variable, "HF_HUB_OFFLINE"),
    "hf_token?": lambda x: _set_variable("HF_TOKEN", x is not True and x),
    "rope_scaling=": _rope_scaling,
    "rope_scale=": lambda x: _rope(factor=float(x)),
    "rope_freq_scale=": lambda x: _rope(factor=1 / (float(x) or 1)),
    "yarn_orig_ctx=": lambda x: _rope(original_max_position_embeddings=int(x)) if int(x) else {},
    "yarn_beta_fast=": lambda x: _rope(beta_fast=float(x)) if float(x) > 0 else {},
    "yarn_beta_slow=": lambda x: _rope(beta_slow=float(x)) if float(x) > 0 else {},
    **_each(
        "rope_theta= rope_freq_base=",
        lambda x: {"hf_overrides": {"rope_theta": float(x)}} if float(x) else {},
    ),
    **_each("task= convert=", lambda x: {"runner": x}),
    **_each("embedding embeddings", _switch(is_embedding=True)),
    "pooling=": _pooling,
    **_each("pooler_config= override_pooler_config=", _pooler_config),
    **_each("no_mmproj language_only disable_multimodal", _switch(language_model_only=True)),
    "mmproj_auto": lambda is_on: {} if is_on else {"language_model_only": True},
    # Memory and devices.
    **_each("ctx_size= kv_unified_per_slot=", lambda x: {"max_model_len": x}),
    "parallel=": lambda x: {} if str(x) == "-1" else {"max_num_seqs": x},
    **_each("cache_type_k= cache_type_v=", _cache_type),
    "fit?": lambda x: _choose(x, {word: {} for word in ("on", "true", "1", *_OFF)}),
    **_each(
        " ".join(f"{x}=" for x in _EXPERT_SIZES),
        lambda x: {"enable_expert_parallel": True} if int(x) > 1 else {},
    ),
    "use_ray": _switch(distributed_executor_backend="ray"),
    "device_memory_utilization=": lambda x: {"gpu_memory_utilization": x},
    "disable_radix_cache": _switch(enable_prefix_caching=False),
    "cache_prompt": lambda is_on: {"enable_prefix_caching": is_on},
    "enable_hicache": _switch(enable_hierarchical_cache=True),
    # Speculation.
    "spec_type=": _speculation_types,
    "spec_method=": lambda x: _speculation(method=x),
    **_each(
        "spec_model= speculative_model= spec_draft_model= model_draft= spec_draft_hf= "
        "hf_repo_draft=",
        lambda x: _speculation(model=x),
    ),
    **_each(
        "spec_tokens= num_speculative_tokens= spec_draft_n_max= draft= draft_n= draft_max=",
        lambda x: _speculation(num_speculative_tokens=int(x)),
    ),
    "speculative_draft_model_revision=": lambda x: _speculation(revision=x),
    # Sampling and chats.
    **{f"{flag}=": partial(_sampling_default, name) for flag, name in _SAMPLING_FLAGS.items()},
    "dry_sequence_breaker+": _sequence_breakers,
    "reverse_prompt+": lambda x: {"override_generation_config": {"stop": _unescaped(x)}},
    "sampling_defaults=": lambda x: {"generation_config": x},
    "preferred_sampling_params=": lambda x: {"override_generation_config": dict(json_value(x))},
    "structured_outputs_config=": _structured_outputs,
    "chat_template_file=": lambda x: {"chat_template": x},
    "chat_template_kwargs=": lambda x: _template_variables(**json_value(x)),
    "reasoning?": _reasoning,
    "reasoning_effort=": _reasoning_effort,
    "reasoning_preserve": _reasoning_preserved,
    "reasoning_format=": lambda x: _choose(
        x, {"auto": {}, "deepseek": {}, "none": {"reasoning_parser": "none"}}
    ),
    # The server.
    "alias=": lambda x: {"served_model_name": x.split(",")},
    "api_key_file=": _keys_in,
    "cors_origins=": lambda x: {} if x == "localhost" else {"allowed_origins": x.split(",")},
    "sleep_idle_seconds=": lambda x: {} if str(x) == "-1" else {"keep_alive": x},
}


def restate_together(ours: Settings, theirs: Mapping[str, Any]) -> Settings:
    """The last step, for our options' values and for flags whose meaning depends on another."""
    for name in ours.keys() & _VALUES:
        ours[name] = _VALUES[name].get(str(ours[name]), ours[name])
    scales = [x for x in ("--rope-scale", "--rope-freq-scale") if float(theirs.get(x, 1)) != 1]
    if scales and "--rope-scaling" not in theirs:
        raise LoadError(f"{scales[0]} needs --rope-scaling linear or yarn")
    if float(theirs.get("--repeat-penalty", 1)) != 1:  # Or it would count the whole context.
        ours["override_generation_config"].setdefault("repeat_last_n", REPEAT_LAST_N)
    if str(ours.get("n_gpu_layers")) == "0":
        del ours["n_gpu_layers"]
        if ours.setdefault("device", "cpu") != "cpu":
            raise LoadError("--n-gpu-layers 0 contradicts --device")
    elif str(theirs.get("--fit")).lower() in _OFF:
        ours.setdefault("n_gpu_layers", "all")
    for flag in (f"--{x}".replace("_", "-") for x in _EXPERT_SIZES):
        if str(theirs.get(flag, 1)) not in ("1", str(ours.get("tensor_parallel_size"))):
            logger.warning("%s has no effect: --tensor-parallel-size divides the experts", flag)
    # With this flag, SGLang's --dp-size divides the GPUs of --tp-size, and does not multiply them.
    if theirs.get("--enable-dp-attention") and ours.pop("data_parallel_size", None):
        logger.warning("--dp-size has no effect beside --enable-dp-attention: one replica starts")
    return ours
