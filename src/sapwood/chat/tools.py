"""The tools that a reply may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.errors import RequestError
from sapwood.text.schemas import Schema, close_objects, read_schema, subschemas

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
MAX_TOOLS = 512
MAX_SUBSCHEMAS = 20_000  # Of all of a request's tools.
MAX_CALLS = 32  # In one reply. A model that must call something can otherwise repeat for ever.


@dataclass(frozen=True)
class Tool:
    """A function that a reply may call, with its checked schema."""

    name: str
    parameters: Schema
    param: str  # The field that errors in the schema name.


@dataclass(frozen=True)
class ToolChoice:
    """Whether a reply may or must call tools, which ones, and how many times."""

    mode: str = "auto"  # auto, none or required
    names: tuple[str, ...] | None = None  # The tools that may be called, or None for all.
    max_calls: int = MAX_CALLS
    is_named: bool = False

    @classmethod
    def parse(cls, given: Any, parallel: bool | None = None) -> "ToolChoice":
        """Reads `tool_choice`, as OpenAI's chat or Responses API has it."""
        max_calls = 1 if parallel is False else MAX_CALLS
        if isinstance(given, Mapping) and given.get("type") == "allowed_tools":
            match given.get("allowed_tools", given):
                case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
                    return cls(mode, tuple(map(_chosen_name, tools)), max_calls)
        if given in (None, "auto", "none", "required"):
            return cls(given or "auto", None, max_calls)
        return cls("required", (_chosen_name(given),), 1, is_named=True)


def _chosen_name(given: Any) -> str:
    match given:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    raise RequestError("tool_choice must be auto, none, required or a function", "tool_choice")


def callable_tools(specs: Sequence[Mapping[str, Any]], choice: ToolChoice) -> list[Tool]:
    if len(specs) > MAX_TOOLS:
        raise RequestError(f"tools lists {len(specs)}; the limit is {MAX_TOOLS}", "tools")
    tools: dict[str, Tool] = {}
    names, num_subschemas = set(), 0
    for index, spec in enumerate(specs):
        name = _name(spec, where := f"tools[{index}]")
        if name in names:
            raise RequestError(f"{where} repeats the name {name}", where)
        names.add(name)
        if choice.mode != "none" and (choice.names is None or name in choice.names):
            tools[name] = Tool(name, _parameters(spec["function"].get("parameters"), where), where)
            num_subschemas += sum(1 for _ in subschemas(tools[name].parameters))
            if num_subschemas > MAX_SUBSCHEMAS:
                raise RequestError(f"tools hold over {MAX_SUBSCHEMAS} subschemas", "tools")
    if unknown := sorted(set(choice.names or ()) - names):
        raise RequestError(f"tool_choice names {unknown[0]!r:.80}, not a tool", "tool_choice")
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, and there are no tools", "tool_choice")
    return list(tools.values())


def _name(spec: Any, where: str) -> str:
    match spec:
        case {"type": str(kind)} if kind != "function":
            raise RequestError(f"{where} has the type {kind!r:.40}; only functions work", where)
        case {"function": {"name": str(name)}} if re.fullmatch(NAME, name):
            return name
    raise RequestError(f"{where} needs a function whose name matches {NAME}", where)


def _parameters(given: Any, where: str) -> Schema:
    schema = read_schema(given or {"additionalProperties": False}, where)
    if schema.setdefault("type", "object") != "object":
        raise RequestError(f"{where}: the type of a tool's parameters must be object", where)
    said = {key for key, value in schema.items() if value not in ({}, [])}
    if "properties" in schema and said <= {"type", "title", "description", "$schema"}:
        schema.setdefault("additionalProperties", False)
    return close_objects(schema)
