"""Translates a Responses request."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.tools import ToolChoice
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.server.bodies import ConversationBody, GenerationBody, Items, Json, read_format


class TextConfig(BaseModel):
    format: Json | None = None


class ReasoningConfig(BaseModel):
    effort: str | None = None


class ResponsesBody(GenerationBody, ConversationBody):
    input: str | Items[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    top_logprobs: int | None = Field(None, ge=0, le=20)
    include: Items[str] | None = None
    store: bool | None = None
    background: bool | None = None
    metadata: Json | None = None
    truncation: str | None = None

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        for name in ("conversation", "prompt"):
            if (self.model_extra or {}).get(name):
                raise RequestError(f"{name} is not supported; use previous_response_id", name)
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
            logprobs=self.top_logprobs or 0 if has_logprobs else None,
        )

    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def to_conversation(self, items: Sequence[Json]) -> Conversation:
        if not items:
            raise RequestError("input must not be empty", "input")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self.build_conversation(
            [*opening, *_messages(items)],
            [_tool(tool) for tool in self.tools or ()],
            ToolChoice.parse(self.tool_choice, self.parallel_tool_calls),
            effort=self.reasoning.effort if self.reasoning else None,
        )


def _messages(items: Sequence[Json]) -> list[Message]:
    """An assistant's thinking, text and calls are items in a row, and make one message."""
    messages: list[Message] = []

    def assistant(*without: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                assistant("content")["content"] = content
            case "message", {"role": str(role), "content": content}:
                messages.append({"role": role, "content": content})
            case "reasoning", _:
                thought = item.get("content") or item.get("summary")
                assistant("reasoning", "content", "tool_calls")["reasoning"] = thought
            case "function_call", {"call_id": str(call_id), "name": name, "arguments": arguments}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output", {"call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case kind, _:
                problem = "that is not supported, or lacks a field"
                raise RequestError(f"input has a {kind!r:.40} item {problem}", "input")
    return messages


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool  # A hosted tool, which `callable_tools` refuses by its type.
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {k: tool[k] for k in keys if tool.get(k) is not None}}
