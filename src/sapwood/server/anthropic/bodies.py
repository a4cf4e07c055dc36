"""Translates a Messages request."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.tools import ToolChoice
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.server.bodies import ConversationBody, GenerationBody, Items, Json, read_format

# Claude Code's first system block. It changes with each request, and would defeat the cache.
BILLING_NOTE = "x-anthropic-billing-header"


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(BaseModel):
    effort: str | None = None
    format: Json | None = None


class CountBody(ConversationBody):
    """The fields of a Messages body that shape its prompt, which count_tokens takes too."""

    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[Json] | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None

    def conversation(self) -> Conversation:
        system = self.system
        if isinstance(system, list):
            system = [x for x in system if not str(x.get("text")).startswith(BILLING_NOTE)]
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content")
        last = messages[-1]
        return self.build_conversation(
            messages,
            [_tool(tool) for tool in self.tools or ()],
            _tool_choice(self.tool_choice),
            effort=self.output_config.effort if self.output_config else None,
            thinks=self.thinking.type != "disabled" if self.thinking else None,
            continues=last["role"] == "assistant" and not last.get("tool_calls"),
        )


class MessagesBody(CountBody, GenerationBody):
    max_tokens: int
    stop_sequences: Items[str] | None = None
    output_format: Json | None = None

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        config = self.output_config or OutputConfig()
        return self.sampling_params(
            defaults,
            read_format(config.format, "output_config.format")
            or read_format(self.output_format, "output_format"),
            stop=self.stop_sequences,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
        )


def _messages(given: InputMessage, where: str) -> Iterator[Message]:
    """A user's tool results become messages of their own, before the rest."""
    if isinstance(given.content, str):
        yield {"role": given.role, "content": given.content}
        return
    texts, calls, thoughts, has_results = [], [], [], False
    for block in given.content:
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(input)}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": input}})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                has_results = True
                yield {"role": "tool", "tool_call_id": call_id, "content": _result(block)}
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use" | "tool_result" | "thinking" as kind}:
                raise RequestError(f"{where} has a {kind} block that lacks a field", where)
            case _:
                texts.append(block)
    if texts or calls or not has_results:
        reasoning = "\n".join(thoughts) or None
        yield {"role": given.role, "content": texts, "tool_calls": calls, "reasoning": reasoning}


def _result(block: Json) -> Any:
    """No template has a place for `is_error`, so it is said in words."""
    content = block.get("content") or ""
    if not block.get("is_error"):
        return content
    return ["Error:", *content] if isinstance(content, list) else f"Error: {content}"


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool  # A hosted tool, which `callable_tools` refuses by its type.
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema", {})}}


def _tool_choice(given: Any) -> ToolChoice:
    match given:
        case None:
            return ToolChoice()
        case {"type": "tool", "name": str(name)}:
            return ToolChoice.parse({"function": {"name": name}})
        case {"type": "auto" | "any" | "none" as kind}:
            parallel = not given.get("disable_parallel_tool_use")
            return ToolChoice.parse("required" if kind == "any" else kind, parallel)
    raise RequestError("the type of tool_choice must be auto, any, none or tool", "tool_choice")
