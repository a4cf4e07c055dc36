"""The sampling fields as llama.cpp reads them, which llama-server and Ollama both follow."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, Field, field_validator

from sapwood.core.constraints import StructuredOutputsParams
from sapwood.core.sampling_params import REPEAT_LAST_N, SamplingParams
from sapwood.server.fields.bodies import GenerationBody

logger = logging.getLogger(__name__)

RANDOM_SEED = 2**32 - 1  # Or -1.
DEFAULTS = {
    "max_tokens": None,
    "temperature": 0.8,
    "top_k": 40,
    "repeat_last_n": REPEAT_LAST_N,
    "temperature_last": True,
}
NEVER_CUT = "a prompt is never cut, and one that does not fit the model's context is refused"
SET_AT_START = "the server's own options decide it"


class LlamaCppFields(GenerationBody):
    """Negative limits are no limits, and the temperature applies after the filters."""

    max_tokens: int | None = Field(
        None,
        validation_alias=AliasChoices(
            "n_predict", "num_predict", "max_completion_tokens", "max_tokens"
        ),
    )

    @field_validator("seed")
    @classmethod
    def _read_seed(cls, seed: int | None) -> int | None:
        return None if seed in (-1, RANDOM_SEED) else seed

    @field_validator("temperature", "top_k")
    @classmethod
    def _raise_to_zero(cls, value: float | None) -> float | None:
        return 0 if value is not None and value < 0 else value

    @field_validator("stop")
    @classmethod
    def _drop_empty_stops(cls, stop: str | list[str] | None) -> list[str] | None:
        return list(filter(None, [stop] if isinstance(stop, str) else stop or ())) or None

    def llama_cpp_params(
        self,
        defaults: Mapping[str, Any],
        response_format: StructuredOutputsParams | None,
        **own: Any,
    ) -> SamplingParams:
        fields, defaults = self, {**DEFAULTS, **defaults}
        if (self.max_tokens or 0) < 0:
            fields, defaults["max_tokens"] = self.model_copy(update={"max_tokens": None}), None
        return fields.sampling_params(defaults, response_format, **own)


def note_unused(given: Mapping[str, Any] | None, reasons: Mapping[str, str]) -> None:
    """Logs, once for each, the fields of `reasons` that a request has switched on."""
    for name, reason in reasons.items():
        if given and given.get(name) not in (None, 0, -1):
            _log_unused(name, reason)


@functools.cache
def _log_unused(name: str, reason: str) -> None:
    logger.warning("a request's %s has no effect: %s", name, reason)
