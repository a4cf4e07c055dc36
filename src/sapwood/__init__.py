"""Sapwood: an LLM inference and serving engine for agents and RAG."""

from typing import TYPE_CHECKING

from sapwood.core.constraints import StructuredOutputsParams
from sapwood.core.errors import EngineError, LoadError, RequestError
from sapwood.core.lora_request import LoRARequest
from sapwood.core.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from sapwood.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from sapwood.llm.api import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `sapwood --help` does not import the engine.
    if name == "LLM":
        from sapwood.llm.api import LLM

        return LLM
    raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
