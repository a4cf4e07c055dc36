"""Bodies of chat and text completions."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import MAX_LOGPROBS, SamplingParams
from sapwood.server.fields.bodies import (
    GenerationBody,
    Items,
    Json,
    check_choices,
    read_format,
    split_prompts,
)
from sapwood.server.fields.documents import DocumentsBody


class StreamOptions(BaseModel):
    """Which chunks of a stream report usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(GenerationBody):
    """The fields that chat and text completions share."""

    stream_options: StreamOptions | None = None
    n: int | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    response_format: Json | None = None
    timings_per_token: bool | None = None

    def choice_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        response_format = read_format(self.response_format, "response_format")
        return self.sampling_params(defaults, response_format, **own)


class CompletionBody(ChoicesBody):
    """A body of /v1/completions."""

    prompt: str | list[Any]
    logprobs: int | None = None

    def prompts(self) -> list[str | list[int]]:
        prompts = split_prompts(self.prompt, "prompt")
        check_choices(len(prompts) * (self.n or 1), "prompt")
        return prompts

    def only_prompt(self) -> str | list[int]:
        first, *others = self.prompts()
        if others:
            raise RequestError("prompt must be a single one here", "prompt")
        return first

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scores_echo = self.echo and self.prompt_logprobs is None
        own = {"prompt_logprobs": self.logprobs} if scores_echo else {}
        if "max_tokens" in self.model_fields_set:  # An explicit null asks for no limit.
            defaults = {**defaults, "max_tokens": None}
        return self.choice_params(defaults, **own)


class ChatBody(ChoicesBody, DocumentsBody):
    """A body of /v1/chat/completions."""

    messages: Items[Json]
    max_completion_tokens: int | None = Field(None, ge=0)
    wants_logprobs: bool | None = Field(None, alias="logprobs")
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    separate_reasoning: bool | None = None
    include_reasoning: bool | None = None

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.wants_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.choice_params(
            {"max_tokens": None, **defaults},
            max_tokens=self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.wants_logprobs else None,
        )
