"""Judges a reply by its request's schemas, and by the user's own check."""

import functools
import json
import runpy
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from sapwood.bench.calls import Json
from sapwood.bench.events import Choice, Reply
from sapwood.core.errors import LoadError, first_line

Check = Callable[[Json, Json], object]


def load_check(spec: str) -> Check:
    path, _, name = spec.rpartition(":")
    if not path:
        raise LoadError(f"--check {spec!r} is not valid: expected FILE.py:FUNCTION")
    try:
        check: Check | None = runpy.run_path(path).get(name)
    except Exception as error:
        raise LoadError(f"cannot load the check from {path}: {first_line(error)}") from None
    if not callable(check):
        raise LoadError(f"{path} has no function {name!r}")
    return check


def judge(body: Json, reply: Reply, check: Check | None) -> str | None:
    """Says what is wrong with a reply, if anything, without quoting the reply."""
    for choice in reply.choices.values():
        try:
            fault = _broken_promise(body, choice)
        except Exception as error:  # A trace's schemas can be broken in any way.
            return f"the request's schema cannot be checked: {type(error).__name__}"
        if fault:
            return fault + (" (cut by the token limit)" if choice.finish_reason == "length" else "")
        if check and (fault := _run_check(check, body, choice)):
            return fault
    return None


def _run_check(check: Check, body: Json, choice: Choice) -> str | None:
    calls = [vars(call) for call in choice.calls.values()]
    reply = {"content": choice.text, "tool_calls": calls, "finish_reason": choice.finish_reason}
    try:
        return None if check(body, reply) else "the check refused the reply"
    except Exception as error:
        return f"the check raised {type(error).__name__}: {first_line(error)}"


def _broken_promise(body: Json, choice: Choice) -> str | None:
    functions = [tool.get("function", tool) for tool in body.get("tools") or ()]
    tools = {x.get("name"): x.get("parameters") or x.get("input_schema") or {} for x in functions}
    asked = body.get("tool_choice")
    mode: Json = asked if isinstance(asked, dict) else {"type": asked}
    wanted, named = mode.get("type"), mode.get("function", mode).get("name")
    for call in choice.calls.values():
        if call.name not in tools or wanted == "none" or named not in (None, call.name):
            return "the reply calls a tool that was not offered"
        if fault := _breach(call.arguments or "{}", tools[call.name]):
            return f"a tool call {fault}"
    if choice.calls:
        return None
    if named or wanted in ("required", "any"):
        return "the reply lacks the required tool call"
    if (schema := _answer_schema(body)) is not None and (fault := _breach(choice.text, schema)):
        return f"the reply {fault}"
    return None


def _answer_schema(body: Json) -> Any:
    holder = body.get("text") or body.get("output_config") or {"format": body.get("output_format")}
    wanted: Json = body.get("response_format") or holder.get("format") or {}
    if wanted.get("type") == "json_schema":
        return wanted.get("json_schema", wanted).get("schema", {})
    if wanted.get("type") == "json_object":
        return {"type": "object"}
    schema = (body.get("structured_outputs") or {}).get("json", body.get("guided_json"))
    return json.loads(schema) if isinstance(schema, str) else schema


def _breach(text: str, schema: Any) -> str | None:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, as JSON does.
    except (ValueError, RecursionError):
        return "is not JSON"
    error = best_match(_validator(json.dumps(schema)).iter_errors(value))
    return None if error is None else f"breaks its schema's {error.validator!r}"


@functools.lru_cache(64)
def _validator(source: str) -> Validator:
    schema = json.loads(source)
    # An empty registry, so that a $ref in a trace is never fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())
