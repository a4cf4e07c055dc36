"""How a model's states become an embedding or a score, as sentence-transformers' files declare."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.core.errors import LoadError
from sapwood.core.weight import Floats
from sapwood.models.config import Config
from sapwood.weights.files import read_json, read_text

# Each mode's name, and that of its flag in older files.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "lasttoken": "lasttoken",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
}


@dataclass(frozen=True)
class PoolingConfig:
    """How an encoder's token states become one vector, as sentence-transformers describes it."""

    pooling: str
    normalizes: bool = False
    has_sigmoid: bool = False
    max_tokens: int | None = None
    lowers_case: bool = False
    prefix: str = ""

    def pool(self, states: Floats) -> Floats:
        pooled: Floats
        if self.pooling in ("cls", "lasttoken"):
            pooled = states[0 if self.pooling == "cls" else -1].copy()
        elif self.pooling == "max":
            pooled = states.max(0)
        elif self.pooling == "weightedmean":
            pooled = np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32))
        else:
            pooled = states.sum(0) / len(states) ** (1 if self.pooling == "mean" else 0.5)
        return np.exp(-np.logaddexp(0, -pooled)) if self.has_sigmoid else pooled


def declares_embedder(folder: Path) -> bool:
    return "Pooling" in _modules(folder)


def read_pooling_config(
    folder: Path | None, config: Config, *, is_causal: bool, scores: bool
) -> PoolingConfig:
    """A model that declares nothing is pooled as vLLM would."""

    def settings(name: str) -> dict[str, Any]:
        return read_json(folder / name, required=False) if folder else {}

    own, general = (
        settings("sentence_bert_config.json"),
        settings("config_sentence_transformers.json"),
    )
    limit = own.get("max_seq_length") or settings("tokenizer_config.json").get("model_max_length")
    limit = limit if type(limit) is int and limit > 0 else None
    if scores:
        named = general.get("activation_fn") or config.section("sentence_transformers").get(
            "activation_fn"
        )
        name = str(named or config.get("sbert_ce_default_activation_function", "Sigmoid"))
        if not name.endswith(("Sigmoid", "Identity")):
            raise LoadError(f"the reranker's activation {name:.80} is not supported")
        return PoolingConfig("cls", has_sigmoid=name.endswith("Sigmoid"), max_tokens=limit)

    modules = _modules(folder) if folder else {}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise LoadError(f"the embedder's {min(others):.80} module is not supported")
    if "Pooling" not in modules:
        stated = config.get("pooling") if config.get("is_gguf") else None
        mode = stated or ("lasttoken" if is_causal else "cls")
        return PoolingConfig(mode, normalizes=True, max_tokens=limit)
    declared = settings(f"{Path(modules['Pooling']).name}/config.json")
    flagged = [mode for mode, flag in POOLINGS.items() if declared.get(f"pooling_mode_{flag}")]
    modes = declared.get("pooling_mode") or flagged
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or str(modes[0]) not in POOLINGS:
        raise LoadError(
            f"the embedder's pooling is {modes!r:.80}; expected one of {', '.join(POOLINGS)}"
        )
    prefix = str(
        Config(general).section("prompts").get(str(general.get("default_prompt_name")), "")
    )
    if prefix and declared.get("include_prompt") is False:
        raise LoadError("a default prompt with include_prompt false is not supported")
    return PoolingConfig(
        modes[0], "Normalize" in modules, False, limit, bool(own.get("do_lower_case")), prefix
    )


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each sentence-transformers module, by its kind."""
    if not (file := folder / "modules.json").exists():
        return {}
    try:
        return {x["type"].rpartition(".")[2]: str(x["path"]) for x in json.loads(read_text(file))}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise LoadError(f"{file} must list modules, each with a type and a path") from None
