"""Gathers a streamed reply, in the dialect of its route."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sapwood.bench.calls import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json


class StreamError(Exception):
    """The server reported a failure inside a stream."""


@dataclass
class ToolCall:
    """A call in a reply, gathered from its pieces."""

    name: str = ""
    arguments: str = ""


@dataclass
class Choice:
    """What one choice of a streamed reply has said so far."""

    text: str = ""
    calls: defaultdict[int, ToolCall] = field(default_factory=lambda: defaultdict(ToolCall))
    finish_reason: str | None = None


@dataclass
class Reply:
    """A streamed reply, gathered from its events."""

    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None

    def count(self, prompt: Any, output: Any, cached: Any) -> None:
        self.prompt_tokens = self.prompt_tokens if prompt is None else int(prompt)
        self.output_tokens = self.output_tokens if output is None else int(output)
        self.cached_tokens = self.cached_tokens if cached is None else int(cached)


def read_event(reply: Reply, route: str, event: Json) -> bool:
    """Adds an event to the reply. True if it carried output, and not just a role or usage."""
    if event.get("error") or "error" in (event.get("type"), event.get("object")):
        raise StreamError(error_message(event))
    return _READERS[route](reply, event)


def error_message(document: Any) -> str:
    while isinstance(document, dict):
        if not (inner := document.get("error") or document.get("message")):
            break
        document = inner
    return str(document)


def _read_choices(reply: Reply, event: Json) -> bool:
    if usage := event.get("usage"):
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reply.count(usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)
    has_output = False
    for item in event.get("choices") or ():
        choice, delta = reply.choices[item.get("index") or 0], item.get("delta") or {}
        choice.text += (text := delta.get("content") or item.get("text") or "")
        choice.finish_reason = item.get("finish_reason") or choice.finish_reason
        for piece in (pieces := delta.get("tool_calls") or ()):
            call, function = choice.calls[piece.get("index") or 0], piece.get("function") or {}
            call.name = call.name or function.get("name") or ""
            call.arguments += function.get("arguments") or ""
        if text or pieces or delta.get("reasoning") or delta.get("reasoning_content"):
            has_output = True
    return has_output


def _read_response(reply: Reply, event: Json) -> bool:
    kind, choice = event["type"].removeprefix("response."), reply.choices[0]
    if kind == "output_text.delta":
        choice.text += event["delta"]
    elif kind == "output_item.added" and event["item"]["type"] == "function_call":
        choice.calls[event["output_index"]].name = event["item"]["name"]
        return True
    elif kind == "function_call_arguments.delta":
        choice.calls[event["output_index"]].arguments += event["delta"]
    elif kind == "failed":
        raise StreamError(error_message(event["response"]))
    elif kind in ("completed", "incomplete"):
        choice.finish_reason = "stop" if kind == "completed" else "length"
        usage = event["response"].get("usage") or {}
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        reply.count(usage.get("input_tokens"), usage.get("output_tokens"), cached)
    return bool(event.get("delta"))


def _read_message(reply: Reply, event: Json) -> bool:
    choice, delta = reply.choices[0], event.get("delta") or {}
    if usage := event.get("message", event).get("usage"):
        prompt, cached = usage.get("input_tokens"), usage.get("cache_read_input_tokens")
        if prompt is not None:  # This dialect leaves cached tokens out of its input count.
            prompt += (cached or 0) + (usage.get("cache_creation_input_tokens") or 0)
        reply.count(prompt, usage.get("output_tokens"), cached)
    if (block := event.get("content_block")) and block["type"] == "tool_use":
        choice.calls[event["index"]].name = block["name"]
        return True
    choice.text += delta.get("text") or ""
    if delta.get("partial_json"):
        choice.calls[event["index"]].arguments += delta["partial_json"]
    if reason := delta.get("stop_reason"):
        choice.finish_reason = "length" if reason == "max_tokens" else reason
    return any(delta.get(name) for name in ("text", "thinking", "partial_json"))


_READERS: dict[str, Callable[[Reply, Json], bool]] = {
    CHAT: _read_choices,
    COMPLETIONS: _read_choices,
    RESPONSES: _read_response,
    MESSAGES: _read_message,
}
