"""Tools for a model whose template ignores them: all is said in ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.chat.calls.base import Call, CallFormat
from sapwood.chat.conversation import Message

INSTRUCTIONS = """You can call these functions, which are described in JSON Schema:
{tools}

To call one, write this, with its own name and arguments:
{example}
Once you have its result, or if no function is needed, answer in plain words."""
RESULT = "The function {name} returned:\n{text}"
# Without a question after it, SmolLM2 answers a result by making the same call again.
QUESTION = "\n\nWhat does that tell us?"
EXAMPLE = Call("function_name", {"argument_name": "value"})


def spell_out(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    form: CallFormat,
    *,
    has_system_role: bool,
) -> list[Message]:
    runs: list[list[Message]] = []
    names: dict[str, str] = {}
    follows_result = False
    for message, following in zip(messages, [*messages[1:], {"role": "assistant"}], strict=True):
        is_result, text = message["role"] == "tool", message["content"]
        if is_result:
            name = names.get(str(message.get("tool_call_id")), "call")
            text += QUESTION if following["role"] == "assistant" else ""
            message = {"role": "user", "content": RESULT.format(name=name, text=text)}
        elif calls := message.get("tool_calls"):
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            written = form.write(
                [Call(x["function"]["name"], x["function"]["arguments"]) for x in calls]
            )
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = f"{text}\n{written}" if text else written
        if follows_result and message["role"] == "user":  # Some templates need turns to alternate.
            runs[-1].append(message)
        else:
            runs.append([message])
        follows_result = is_result
    plain = [run[-1] | {"content": "\n".join(x["content"] for x in run)} for run in runs]
    return _instruct(plain, tools, form, has_system_role) if tools else plain


def _instruct(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat, has_system: bool
) -> list[Message]:
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = INSTRUCTIONS.format(tools=lines, example=form.write([EXAMPLE]))
    if messages[0]["role"] in ("system", "developer"):
        system, messages = f"{messages[0]['content']}\n\n{system}", messages[1:]
    if has_system or not messages:
        return [{"role": "system", "content": system}, *messages]
    return [{**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
