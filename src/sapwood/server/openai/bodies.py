"""Request bodies. Types are checked here, ranges by `SamplingParams`. Unknown keys are ignored."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from sapwood.chat.conversation import Conversation
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams

# Other engines obey these, so ignoring one would pass off a wrong answer as a right one.
UNSUPPORTED = (
    *("structured_outputs", "regex", "ebnf", "json_schema", "grammar", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("functions", "lora_path", "use_beam_search", "suffix", "chat_template", "prompt_embeds"),
)
SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
MAX_CHOICES_PER_BODY = 1024


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = Field(
        None, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    priority: int | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    response_format: dict[str, Any] | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """The route's `own` values, then the request's, then the model's, then neutral ones."""
        for name in UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise RequestError(f"{name} is not supported", name)
        if self.response_format and self.response_format.get("type") != "text":
            raise RequestError("response_format supports only the type text", "response_format")
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        values = {name: getattr(self, name) for name in SAMPLING_FIELDS} | own
        return SamplingParams(**{**defaults, **{k: v for k, v in values.items() if v is not None}})


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    logprobs: int | None = None

    def prompts(self) -> list[str | list[int]]:
        is_one = not (self.prompt and isinstance(self.prompt[0], str | list))
        prompts = [self.prompt] if isinstance(self.prompt, str) or is_one else self.prompt
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise RequestError("prompt must be a string, token ids, or a list of either", "prompt")
        if len(prompts) * (self.n or 1) > MAX_CHOICES_PER_BODY:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES_PER_BODY}", "prompt")
        return prompts

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scores_echo = self.echo and self.prompt_logprobs is None
        own = {"prompt_logprobs": self.logprobs} if scores_echo else {}
        if "max_tokens" in self.model_fields_set:  # An explicit null asks for no limit.
            defaults = {**defaults, "max_tokens": None}
        return self.sampling_params(defaults, **own)


class ConversationBody(Body):
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        continues, opens = bool(self.continue_final_message), self.add_generation_prompt
        variables: dict[str, Any] = {}
        if effort := self.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return Conversation(
            messages,
            self.tools or None,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            variables=variables | (self.chat_template_kwargs or {}),
        )


class ChatBody(GenerationBody, ConversationBody):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tool_choice: Any = None

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.tool_choice != "none" and (self.tools or self.tool_choice not in (None, "auto")):
            raise RequestError("tools are not supported unless tool_choice is none", "tools")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = self.max_completion_tokens
        return self.sampling_params(
            {"max_tokens": None, **defaults},
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
        )


class TokenizeBody(ConversationBody):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: list[int]
