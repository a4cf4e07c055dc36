"""A reply as every dialect sees it: parts in order, each of which grows a piece at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Part:
    """One stretch of a reply: thinking, text or a tool call."""

    kind: Kind
    text: str = ""  # For a call, its arguments as JSON.
    name: str = ""
    call_id: str = ""
    is_whole: bool = False  # False for the part that the reply's end cut short.


class Delta(NamedTuple):
    """The text that has just been added to a part."""

    part: Part
    text: str
    is_first: bool


def call_object(call: Part, arguments: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.call_id, "type": "function", "function": function}


def as_message(parts: Sequence[Part]) -> dict[str, Any]:
    """Turns a reply's parts into an assistant message, which can join a conversation."""
    text, reasoning = ("".join(x.text for x in parts if x.kind == y) for y in ("text", "reasoning"))
    message: dict[str, Any] = {"role": "assistant", "content": text or (None if parts else "")}
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := [call_object(part, part.text) for part in parts if part.kind == "call"]:
        message["tool_calls"] = calls
    return message
