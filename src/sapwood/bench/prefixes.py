"""Makes any server's cache cold or warm, by what the prompts begin with."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from random import Random
from typing import Any

from sapwood.bench.calls import COMPLETIONS, MESSAGES, RESPONSES, Call, Json, short_call

MAX_PRIMERS = 32


def prepare(calls: Sequence[Call], cache: str, rng: Random) -> tuple[list[Call], list[Call]]:
    """The calls to send first, unmeasured, and those to measure.

    Cold gives each call a tag of its own. Warm gives them all one, which is new too: otherwise an
    earlier run would have left whole prompts in the cache.
    """
    if cache == "as-is":
        return [], list(calls)
    if cache == "cold":
        return [], [_tagged(call, _new_tag(rng)) for call in calls]
    tag = _new_tag(rng)
    return [_tagged(x, tag) for x in _openings(calls)], [_tagged(x, tag) for x in calls]


def _new_tag(rng: Random) -> str:
    return str(rng.randrange(10**8, 10**9))


def _tagged(call: Call, tag: str) -> Call:
    body = dict(call.body)
    if call.route == COMPLETIONS:
        body["prompt"] = _before(body.get("prompt"), tag)
    elif call.route in (RESPONSES, MESSAGES):
        name = _system_field(call)
        body[name] = _before(body.get(name) or "", tag)
    elif first := _first_object(body.get("messages")):
        opening = {**first, "content": _before(first.get("content") or "", tag)}
        body["messages"] = [opening, *body["messages"][1:]]
    if tool := _first_object(body.get("tools")):  # Some templates put the tools first.
        body["tools"] = [_tagged_tool(tool, tag), *body["tools"][1:]]
    return replace(call, body=body)


def _tagged_tool(tool: Json, tag: str) -> Json:
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _tagged_tool(tool["function"], tag)}
    if "description" not in tool:
        return tool
    return {**tool, "description": _before(tool["description"], tag)}


def _before(content: Any, tag: str) -> Any:
    """Puts `tag` before text, parts, token ids or several prompts; leaves anything else."""
    match content:
        case str():
            return f"{tag}\n{content}"
        case [dict(), *_]:
            return [{"type": "text", "text": f"{tag}\n"}, *content]
        case [int(), *_]:
            return [100 + int(digit) for digit in tag] + content
        case list():
            return [_before(prompt, tag) for prompt in content]
    return content


def _openings(calls: Sequence[Call]) -> list[Call]:
    """Short calls for the beginnings that recur, which a server in steady use would have cached."""
    groups = defaultdict[str, list[Call]](list)
    openings = {}
    for call in calls:
        opening = _opening(call)
        key = json.dumps([call.route, opening.body])
        groups[key].append(call)
        openings[key] = opening
    for key, group in groups.items():
        if group[0].route == COMPLETIONS:
            prompts = [x for call in group if isinstance(x := call.body.get("prompt"), str)]
            openings[key].body["prompt"] = commonprefix(prompts)  # noqa: RUF071  # Not paths.
    commonest = sorted(groups, key=lambda key: -len(groups[key]))[:MAX_PRIMERS]
    return [openings[key] for key in commonest if len(groups[key]) > 1]


def _opening(call: Call) -> Call:
    opening = short_call(call.route)
    kept = ("model", "tools", "cache_salt", "chat_template_kwargs", _system_field(call))
    opening.body.update({name: call.body[name] for name in kept if name in call.body})
    name = "input" if call.route == RESPONSES else "messages"
    first = _first_object(call.body.get(name))
    if first and first.get("role") in ("system", "developer") and name in opening.body:
        opening.body[name].insert(0, first)
    return opening


def _system_field(call: Call) -> str:
    return "instructions" if call.route == RESPONSES else "system"


def _first_object(items: Any) -> Json | None:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else None
