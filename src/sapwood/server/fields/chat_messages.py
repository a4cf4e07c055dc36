"""Messages and tools as OpenAI's chat has them, which other dialects have taken over."""

from collections.abc import Iterator
from typing import Any

from sapwood.core.errors import RequestError
from sapwood.server.fields.bodies import BodyConversation, ConversationBody, Json
from sapwood.server.tools.custom import INPUT
from sapwood.server.tools.toolset import OfferedTool, Toolset, read_choice, skip_hosted


class ChatPromptBody(ConversationBody):
    """The fields besides `messages` that shape the prompt of a chat in OpenAI's form."""

    reasoning_effort: str | None = None
    parallel_tool_calls: bool | None = None

    def conversation(
        self,
        messages: list[Json],
        *,
        effort: str | None = None,
        thinks: bool | None = None,
        continues: bool = False,
    ) -> BodyConversation:
        return self.build_conversation(
            list(map(_with_function_calls, messages)),
            range(len(messages)),
            Toolset(_tools(self.tools or [])),
            read_choice(self.tool_choice, self.parallel_tool_calls),
            effort=effort or self.reasoning_effort,
            thinks=thinks,
            continues=continues,
        )


def ends_in_reply(messages: list[Json]) -> bool:
    """Whether the last message is the start of a reply, which Ollama and llama-server continue."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and not last.get("tool_calls")


def _tools(given: list[Json]) -> Iterator[OfferedTool]:
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        match tool:
            case {"function": {"name": str(name)}}:
                yield OfferedTool(name, where, tool)
            case {"type": "custom"}:
                yield OfferedTool.custom(tool.get("custom", tool), where)
            case {"type": str(kind)} if kind not in ("function", "namespace"):
                skip_hosted(kind)
            case _:
                raise RequestError(f"{where} needs a function with a name", where)


def _with_function_calls(message: Json) -> Json:
    """Past calls of custom tools become calls of their functions."""

    def as_function(call: Any) -> Any:
        match call:
            case {"id": call_id, "custom": {"name": name, "input": text}}:
                return {"id": call_id, "function": {"name": name, "arguments": {INPUT: text}}}
        return call

    calls = message.get("tool_calls")
    return (
        message | {"tool_calls": list(map(as_function, calls))} if type(calls) is list else message
    )
