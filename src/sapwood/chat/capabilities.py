"""How a model writes calls and marks its thinking, found by trying its template."""

import re
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls.base import CallFormat
from sapwood.chat.calls.in_json import Hermes, Llama3, Mistral
from sapwood.chat.calls.pythonic import Pythonic
from sapwood.chat.calls.qwen_coder import Qwen3Coder
from sapwood.chat.conversation import Conversation
from sapwood.chat.template import THINKING_MARKERS, ChatTemplate
from sapwood.core.errors import RequestError

# Formats of tool calls, in the order in which they are tried against a template.
FORMATS: dict[str, CallFormat] = {
    name: form
    for names, form in {
        "qwen3_coder qwen3_xml": Qwen3Coder(),
        "hermes qwen qwen25": Hermes(),
        "mistral": Mistral(),
        "llama3_json llama3": Llama3(),
        "pythonic": Pythonic(),
    }.items()
    for name in names.split()
}

_USER = {"role": "user", "content": "probe_question"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_FUNCTION = {"name": "probe_name", "description": "probe_purpose", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template can render, and the formats that its model writes."""

    format_name: str
    template_has_tools: bool
    takes_parallel_calls: bool
    has_system_role: bool
    thinking_name: str | None

    @classmethod
    def of(
        cls, template: ChatTemplate, tool_parser: str, reasoning_parser: str
    ) -> "TemplateCapabilities":
        def render(*messages: dict[str, Any], **options: Any) -> str:
            try:
                return template.render(Conversation(list(messages), **options))
            except RequestError:
                return ""

        one, two = (render(_USER, *_calls(count), tools=_TOOLS) for count in (1, 2))
        lists_tools = "probe_purpose" in render(_USER, tools=_TOOLS)
        if tool_parser == "auto":
            found = next((x for x, form in FORMATS.items() if re.search(form.signature, one)), None)
            # Calls in a format that we cannot read are worse than a generic prompt.
            lists_tools = lists_tools and found is not None
            tool_parser = found if found and lists_tools else "hermes"

        thinking_name = reasoning_parser.replace("-", "_")
        if thinking_name == "auto":
            marked = (x for x, (_, end) in THINKING_MARKERS.items() if end in template.source)
            thinking_name = next(marked, "none")
        return cls(
            format_name=tool_parser,
            template_has_tools=lists_tools,
            takes_parallel_calls=not lists_tools or bool(two) or not one,
            has_system_role="probe_rule"
            in render({"role": "system", "content": "probe_rule"}, _USER),
            thinking_name=None if thinking_name == "none" else thinking_name,
        )


def _calls(count: int) -> list[dict[str, Any]]:
    function = {"name": "probe_name", "arguments": {"probe_key": "probe_value"}}
    calls = [{"id": str(i) * 9, "type": "function", "function": function} for i in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    return [{"role": "assistant", "tool_calls": calls}, *results]
