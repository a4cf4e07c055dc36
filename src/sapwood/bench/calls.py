"""A request to send."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


@dataclass(frozen=True)
class Call:
    """One request of a workload or a trace."""

    route: str
    body: Json
    time_s: float | None = None  # When a captured request arrived.
    follows: bool = False  # A later turn: it is due when the call before it ends.


def short_call(route: str, text: str = "Hello") -> Call:
    """Makes the smallest request that a route answers."""
    if route == COMPLETIONS:
        return Call(route, {"prompt": text, "max_tokens": 1})
    messages = [{"role": "user", "content": text}]
    if route == RESPONSES:
        return Call(route, {"input": messages, "max_output_tokens": 16})
    return Call(route, {"messages": messages, "max_tokens": 1})
