"""Fields that every dialect takes. Types are checked here, and ranges by `SamplingParams`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeAlias, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from sapwood.chat.conversation import THINKING_SWITCHES, Conversation, Message
from sapwood.chat.tools import ToolChoice
from sapwood.core.constraints import StructuredOutputsParams
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import REPEAT_LAST_N, SamplingParams
from sapwood.engine.inputs.group import LIMITS
from sapwood.server.tools.toolset import Toolset

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)
Json: TypeAlias = dict[str, Any]
# A list whose validation stops at the first bad item, or it could make a million errors.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]

# Other engines obey these fields, so ignoring one would pass off a wrong answer as a right one.
UNSUPPORTED = (
    *("functions", "use_beam_search", "suffix", "chat_template", "prompt_embeds"),
    *("mm_processor_kwargs", "custom_logit_processor", "logits_processors", "documents"),
)
MAX_CHOICES_PER_BODY = LIMITS["choices"]
# Top-level fields of SGLang, llama.cpp and older vLLM, and what each is in `structured_outputs`.
CONSTRAINT_FIELDS = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    **{kind: kind for kind in ("regex", "grammar", "structural_tag")},
    "ebnf": "grammar",
    "json_schema": "json",
}
CONSTRAINT_KEYS = {x.name for x in fields(StructuredOutputsParams)} - {"param"}
SAMPLING_FIELDS = {x.name for x in fields(SamplingParams)} - {"structured_outputs"}


class Body(BaseModel):
    """The base of every request body. Unknown keys are ignored."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def refuse_fields(self, names: Iterable[str], advice: str = "") -> None:
        """Raises if the body sets one of these keys, which it does not declare as fields."""
        extra = self.model_extra or {}
        for name in names:
            if extra.get(name):
                raise RequestError(f"{name} is not supported{advice}", name)


class GenerationBody(Body):
    """The sampling and scheduling fields that every dialect takes."""

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_regex: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = Field(
        None, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    structured_outputs: Json | None = None
    thinking_token_budget: int | None = Field(
        None, validation_alias=AliasChoices("thinking_token_budget", "thinking_budget")
    )
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Items[str] | None = None
    top_n_sigma: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    min_keep: int | None = None
    temperature_last: bool | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    lora_path: str | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_logit_bias(cls, bias: Any) -> Any:
        """Stops at the first bad entry, where pydantic would make an error for each."""
        if not isinstance(bias, dict):
            return bias
        try:
            return {int(key): float(value) for key, value in bias.items()}
        except (TypeError, ValueError, OverflowError):
            raise ValueError("it must map token ids to numbers") from None

    @field_validator("dry_base")
    @classmethod
    def _take_default_below_one(cls, base: float | None) -> float | None:
        """As llama-server does, since its clients send 0 when DRY is off."""
        return None if base is not None and base < 1 else base

    def sampling_params(
        self,
        defaults: Mapping[str, Any],
        response_format: StructuredOutputsParams | None,
        **own: Any,
    ) -> SamplingParams:
        """Each field comes from the dialect's `own` values, else the body, else `defaults`."""
        self.refuse_fields(UNSUPPORTED)
        values = {
            name: getattr(self, name) for name in SAMPLING_FIELDS & type(self).model_fields.keys()
        }
        if self.repeat_penalty is not None and self.repetition_penalty is None:
            values["repetition_penalty"] = self.repeat_penalty
            if self.repeat_penalty != 1:  # llama.cpp's name comes with llama.cpp's window.
                defaults = {"repeat_last_n": REPEAT_LAST_N, **defaults}
        own["structured_outputs"] = self._only_constraint(response_format)
        given = {k: v for each in (values, own) for k, v in each.items() if v is not None}
        return SamplingParams(**{**defaults, **given})

    def _only_constraint(
        self, response_format: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        """The constraint that the body names in any of its fields. It may name only one."""
        extra, wanted = self.model_extra or {}, [response_format] if response_format else []
        for name, kind in CONSTRAINT_FIELDS.items():
            if extra.get(name) not in (None, ""):
                spacing = extra.get("guided_whitespace_pattern")
                values = {kind: extra[name], "whitespace_pattern": spacing}
                wanted.append(StructuredOutputsParams(**values, param=name))
        if self.structured_outputs is not None:
            known = self.structured_outputs.keys() & CONSTRAINT_KEYS
            wanted.append(StructuredOutputsParams(**{k: self.structured_outputs[k] for k in known}))
        if len(wanted) > 1:
            first, second = wanted[0].param, wanted[1].param
            raise RequestError(f"{first} and {second} cannot both constrain a reply", second)
        return wanted[0] if wanted else None


def split_prompts(given: str | list[Any], param: str) -> list[str | list[int]]:
    """Reads one prompt or a list of them. Each is a text or a list of token ids."""
    is_one = not (given and isinstance(given[0], str | list))
    prompts = [given] if isinstance(given, str) or is_one else given
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError(f"{param} must be a string, token ids, or a list of either", param)
    return prompts


def check_choices(count: int, param: str) -> None:
    """Refuses, before any prompt is tokenised, a body that its `RequestGroup` would refuse."""
    if count > MAX_CHOICES_PER_BODY:
        raise RequestError(
            f"{param} makes {count} choices in all; the limit is {MAX_CHOICES_PER_BODY}", param
        )


def read_body(kind: type[B], given: Any) -> B:
    """Validates a body whose kind is known only once it has been looked at."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestValidationError([{**first, "loc": ("body", *first["loc"])}]) from None


def read_format(given: Json | None, param: str) -> StructuredOutputsParams | None:
    """Reads a `response_format`, or the field that another dialect has for it."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:  # As llama.cpp takes it.
            return StructuredOutputsParams(json=schema, param=param)
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True, param=param)
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return StructuredOutputsParams(json=schema, param=param)
        case {"type": "json_schema", "schema": schema} if schema is not None:
            return StructuredOutputsParams(json=schema, param=param)
        case {"type": "structural_tag"}:
            return StructuredOutputsParams(structural_tag=given, param=param)
    kinds = "text, json_object, structural_tag, or json_schema with a schema"
    raise RequestError(f"the type of {param} must be {kinds}", param)


@dataclass
class BodyConversation(Conversation):
    """A conversation, with what it takes to answer in the terms of the body that it came from."""

    toolset: Toolset = field(default_factory=Toolset)
    # For each message, its index in the body's own list. None for a system prompt outside it.
    origins: Sequence[int | None] = ()


class ConversationBody(Body):
    """The fields that every dialect's chat gives to the template."""

    tools: Items[Json] | None = None
    tool_choice: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    def build_conversation(
        self,
        messages: list[Message],
        origins: Sequence[int | None],
        tools: Toolset,
        choice: ToolChoice,
        *,
        effort: str | None = None,
        thinks: bool | None = None,
        continues: bool = False,
    ) -> BodyConversation:
        """Joins what a dialect has read of its body with the fields that all dialects share.

        `thinks` switches thinking on or off, and `continues` extends the last message.
        """
        if self.continue_final_message is not None:
            continues = self.continue_final_message
        opens = self.add_generation_prompt
        variables: Json = {"reasoning_effort": effort} if effort else {}
        own = self.chat_template_kwargs or {}
        if effort and thinks is None:
            thinks = effort != "none"
        if thinks is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, own.get("enable_thinking", thinks))
        choice = tools.choose(choice)
        return BodyConversation(
            messages,
            tools.callable or None,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            variables=variables | own,
            tool_choice=choice,
            listed_tools=tools.listed,
            tool_params=tools.params,
            toolset=tools,
            origins=origins,
        )
