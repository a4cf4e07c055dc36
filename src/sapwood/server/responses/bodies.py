"""Translates a Responses request."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import MAX_LOGPROBS, SamplingParams
from sapwood.server.fields.bodies import (
    BodyConversation,
    ConversationBody,
    GenerationBody,
    Items,
    Json,
    read_format,
)
from sapwood.server.responses.items import read_toolset, to_messages
from sapwood.server.tools.toolset import read_choice


class TextConfig(BaseModel):
    """A body's `text`."""

    format: Json | None = None


class ReasoningConfig(BaseModel):
    """A body's `reasoning`."""

    effort: str | None = None


class ResponsesBody(GenerationBody, ConversationBody):
    """A body of /v1/responses."""

    input: str | Items[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    include: Items[str] | None = None
    store: bool | None = None
    background: bool | None = None
    metadata: Json | None = None
    truncation: str | None = None

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        self.refuse_fields(("conversation", "prompt"), "; use previous_response_id")
        if self.background and (self.stream or self.store is False):
            raise RequestError("a background response must be stored, not streamed", "background")
        if self.truncation not in (None, "disabled"):
            raise RequestError(
                "truncation must be disabled; see truncate_prompt_tokens", "truncation"
            )
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return self.sampling_params(
            {"max_tokens": None, **defaults},
            read_format(self.text.format if self.text else None, "text.format"),
            max_tokens=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
        )

    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def to_conversation(self, items: Sequence[Json]) -> BodyConversation:
        tools = read_toolset(self.tools or [])
        messages, origins = to_messages(items, tools)
        if not messages:
            raise RequestError("input must not be empty", "input")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self.build_conversation(
            [*opening, *messages],
            [*[None] * len(opening), *origins],
            tools,
            read_choice(self.tool_choice, self.parallel_tool_calls),
            effort=self.reasoning.effort if self.reasoning else None,
        )
