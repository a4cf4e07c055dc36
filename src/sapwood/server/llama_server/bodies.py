"""Translates llama-server's requests."""

import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import MAX_LOGPROBS, MAX_PHRASE_CHARS, SamplingParams
from sapwood.server.fields.bodies import Body, GenerationBody, Items, Json, check_choices
from sapwood.server.fields.documents import DocumentsBody
from sapwood.server.fields.llama_cpp_fields import (
    NEVER_CUT,
    SET_AT_START,
    LlamaCppFields,
    note_unused,
)
from sapwood.server.llama_server.samplers import with_samplers
from sapwood.text.tokenizer import Tokenizer

DEFAULTS = {"top_p": 0.95, "min_p": 0.05, "dry_penalty_last_n": 64}
# Each of these would change the reply, so ignoring it would pass off a wrong one as right.
UNSUPPORTED = (
    *("mirostat", "dynatemp_range", "post_sampling_probs", "grammar_lazy", "lora", "image_data"),
)
UNUSED = {
    **dict.fromkeys(("n_keep", "n_discard"), NEVER_CUT),
    **dict.fromkeys(("id_slot", "n_cache_reuse"), "all requests share one prefix cache"),
    **dict.fromkeys(("backend_sampling", "speculative.n_max"), SET_AT_START),
    "t_max_prompt_ms": "llama-server does not read it either",
    "return_progress": "a stream begins with its first token",
    "preserved_tokens": "set skip_special_tokens to false to see special tokens",
}
MAX_BIAS_TEXTS = 1024


class NativeBody(LlamaCppFields):
    """The fields that /completion and /infill share."""

    n: int | None = Field(None, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, validation_alias=AliasChoices("n_probs", "logprobs")
    )
    logit_bias: Any = None
    samplers: str | Items[str] | None = Field(None, max_length=64)
    cache_prompt: bool | None = None
    n_indent: int | None = Field(None, ge=0)
    t_max_predict_ms: int | None = None
    return_tokens: bool | None = None
    timings_per_token: bool | None = None
    response_fields: Items[str] | None = Field(None, max_length=256)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_logit_bias(cls, bias: Any) -> Any:
        return bias  # Its keys may be texts, which `params` reads with the tokenizer.

    def params(
        self, defaults: Mapping[str, Any], tokenizer: Tokenizer, end_ids: Sequence[int] = ()
    ) -> SamplingParams:
        self.refuse_fields(UNSUPPORTED)
        note_unused(self.model_extra, UNUSED)
        bias = _read_bias(self.logit_bias, tokenizer)
        if self.ignore_eos:  # llama.cpp rules the end tokens out, and does not just go past them.
            bias |= dict.fromkeys((*tokenizer.end_token_ids, *end_ids), -math.inf)
        params = self.llama_cpp_params(
            {**DEFAULTS, **defaults},
            None,
            logit_bias=bias,
            logprobs=self.n_probs or None,
            stop_token_ids=[*end_ids, *(self.stop_token_ids or ())],
        )
        return params if self.samplers is None else with_samplers(params, self.samplers)

    def for_scheduling(self) -> GenerationBody:
        """The body, with a new salt if `cache_prompt` is false, so that nothing cached can hit."""
        if self.cache_prompt is False:
            return self.model_copy(update={"cache_salt": uuid.uuid4().hex})
        return self


class NativeCompletionBody(NativeBody):
    """A body of /completion."""

    prompt: str | list[Any] | Json

    def prompts(self) -> list[Any]:
        prompts = split_inputs(self.prompt, "prompt")
        check_choices(len(prompts) * (self.n or 1), "prompt")
        return prompts


class InfillFile(BaseModel):
    """Another file of the repository, as context for /infill."""

    filename: str = "tmp"
    text: str


class InfillBody(NativeBody):
    """A body of /infill."""

    input_prefix: str
    input_suffix: str
    input_extra: Items[InfillFile] | None = None
    prompt: str | None = None  # The start of the middle.


class TemplateBody(DocumentsBody):
    """A body of /apply-template."""

    messages: Items[Json]


class NativeEmbeddingBody(Body):
    """A body of /embedding."""

    content: str | list[Any] = Field(validation_alias=AliasChoices("input", "content"))
    embd_normalize: int | None = Field(None, ge=-1, le=16)
    encoding_format: Literal["float"] | None = None


def split_inputs(given: Any, param: str) -> list[Any]:
    """A list with a token id in it is one input, of ids and texts. Any other is a batch."""
    is_batch = isinstance(given, list) and given and not any(type(x) is int for x in given)
    return [_unwrapped(x, param) for x in (given if is_batch else [given])]


def _unwrapped(given: Any, param: str) -> Any:
    match given:
        case {"multimodal_data": [_, *_]}:
            problem = "send images to /v1/chat/completions"
            raise RequestError(f"multimodal_data is not supported: {problem}", param)
        case {"prompt_string": text}:
            return text
    return given


def _read_bias(given: Any, tokenizer: Tokenizer) -> dict[int, float]:
    """Pairs or an object, of a token id or a text, and a number or false."""
    bias: dict[int, float] = {}
    pairs, num_texts = given or (), 0
    if isinstance(given, dict):
        pairs = [(int(k) if k.isdecimal() and len(k) < 12 else k, x) for k, x in given.items()]
    for pair in pairs if isinstance(pairs, list | tuple) else [None]:
        match pair:
            case [int(token_id), int() | float() as value]:
                ids = [token_id]
            case [str(text), int() | float() as value] if len(text) <= MAX_PHRASE_CHARS:
                if (num_texts := num_texts + 1) > MAX_BIAS_TEXTS:
                    raise RequestError(f"logit_bias has over {MAX_BIAS_TEXTS} texts", "logit_bias")
                ids = tokenizer.encode(text, add_special_tokens=False, param="logit_bias")
            case _:
                problem = "must pair token ids or short texts with numbers or false"
                raise RequestError(f"logit_bias {problem}", "logit_bias")
        for token_id in ids:
            amount = -math.inf if value is False else max(-1e9, min(value, 1e9))
            bias[token_id] = bias.get(token_id, 0) + amount
    return bias
