"""Translates a Messages request."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from sapwood.chat.conversation import Message
from sapwood.chat.documents import Document
from sapwood.chat.tools import ToolChoice
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.server.anthropic.blocks import split_documents, to_messages
from sapwood.server.fields.bodies import (
    BodyConversation,
    ConversationBody,
    GenerationBody,
    Items,
    Json,
    read_format,
)
from sapwood.server.tools.toolset import OfferedTool, Toolset, skip_hosted

# Claude Code's first system block. It changes with each request, and would defeat the cache.
BILLING_NOTE = "x-anthropic-billing-header"


class InputMessage(BaseModel):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class ThinkingConfig(BaseModel):
    """A body's `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(BaseModel):
    """A body's `output_config`."""

    effort: str | None = None
    format: Json | None = None


class CountBody(ConversationBody):
    """The fields of a Messages body that shape its prompt, which count_tokens takes too."""

    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[Json] | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    document_reuse: str | None = None

    def conversation(self) -> BodyConversation:
        self.refuse_fields(("documents",), ": send document blocks")
        system = self.system
        if isinstance(system, list):
            system = [x for x in system if not str(x.get("text")).startswith(BILLING_NOTE)]
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        origins: list[int | None] = [None] * len(messages)
        tools = _toolset(self.tools or [])
        # Moving a later turn's documents to the front would rewrite the conversation's past.
        contents, first = [x.content for x in self.messages], self.messages[0]
        documents: list[Document] = []
        if first.role == "user":
            documents, contents[0] = split_documents(first.content)
        for index, given in enumerate(self.messages):
            messages += to_messages(
                given.role, contents[index], f"messages[{index}].content", tools
            )
            origins += [index] * (len(messages) - len(origins))
        last = messages[-1]
        return self.build_conversation(
            messages,
            origins,
            tools,
            _tool_choice(self.tool_choice),
            effort=self.output_config.effort if self.output_config else None,
            thinks=self.thinking.type != "disabled" if self.thinking else None,
            continues=last["role"] == "assistant" and not last.get("tool_calls"),
        ).given_documents(documents, self.document_reuse)


class MessagesBody(CountBody, GenerationBody):
    """A body of /v1/messages."""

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


def _toolset(given: list[Json]) -> Toolset:
    """Any tool's result can load a deferred tool, but a skipped hosted search never will."""
    tools, can_load = [], True
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        match tool:
            case {"function": dict(function)}:  # As a chat has it.
                tools.append(OfferedTool.of(function, where, function.get("parameters")))
            case {"type": str(kind)} if kind not in ("custom", "function"):
                skip_hosted(kind)
                can_load = can_load and not kind.startswith("tool_search")
            case _:
                tools.append(OfferedTool.of(tool, where, tool.get("input_schema", {})))
    return Toolset(tools, can_load=can_load)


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
