"""The tools that a reply may call."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from sapwood.core.errors import RequestError
from sapwood.text.json_schema.budget import Budget, SchemaError
from sapwood.text.json_schema.choice import OBJECTS, Choice, Terms
from sapwood.text.json_schema.choices import Choices, request_budget
from sapwood.text.json_schema.objects import ObjectKeys
from sapwood.text.schemas import Schema, read_schema
from sapwood.text.values import unenforceable

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
MAX_TOOLS = 512
MAX_OUTLINED = 64  # Arguments that keep their types when a tool's schema cannot be used.
MAX_CALLS = 32  # Without a limit, a model that must call something could repeat calls for ever.


@dataclass(frozen=True)
class Tool:
    """A function that a reply may call, with its schema taken apart into choices."""

    name: str
    choices: Choices
    objects: Sequence[ObjectKeys]  # The choices for its arguments as a whole.
    param: str  # The field that errors in the schema name.

    @property
    def terms(self) -> Terms:
        return self.choices.root + OBJECTS

    @cached_property
    def arguments(self) -> tuple[dict[str, list[Choice]], list[Choice]]:
        """The choices for each argument that is named in any of `objects`, and for any other."""
        named: dict[str, list[Choice]] = {}
        for keys in self.objects:
            for name, terms in keys.named.items():
                named.setdefault(name, []).extend(self.choices.of(terms))
        others = [y for keys in self.objects for _, x in keys.others for y in self.choices.of(x)]
        for name, own in named.items():
            own += others if any(name not in x.choice.properties for x in self.objects) else []
        return named, others

    def relaxed(self, budget: Budget) -> "Tool":
        """Holds each argument only to its types, which are all that reading a call depends on."""
        if not self.choices.is_lenient:
            return self

        def types(choices: list[Choice]) -> Schema:
            return {"type": sorted({"integer" if x.is_integer else x.kind for x in choices})}

        named, others = self.arguments
        required = [x for x in named if all(x in keys.choice.required for keys in self.objects)]
        schema = {"properties": {name: types(x) for name, x in named.items()}, "required": required}
        schema |= {"additionalProperties": types(others)}
        return _tool(self.name, schema, self.param, budget, is_strict=False)


@dataclass(frozen=True)
class ToolChoice:
    """Whether a reply may or must call tools, which ones, and how many times."""

    mode: str = "auto"  # auto, none or required
    names: tuple[str, ...] | None = None  # The tools that may be called, or None for all.
    max_calls: int = MAX_CALLS
    is_named: bool = False  # The request named the one function to call.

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


def callable_tools(
    specs: Sequence[Mapping[str, Any]], choice: ToolChoice, params: Sequence[str] = ()
) -> list[Tool]:
    """Checks the tools' names, and reads the schemas of those that `choice` allows.

    `params` name the field that each spec came from, if that is not its place in `tools`.
    """
    if len(specs) > MAX_TOOLS:
        raise RequestError(f"tools lists {len(specs)}; the limit is {MAX_TOOLS}", "tools")
    tools: dict[str, Tool] = {}
    names, budget = set(), request_budget()
    for index, spec in enumerate(specs):
        name = _name(spec, where := params[index] if params else f"tools[{index}]")
        if name in names:
            raise RequestError(f"{where} repeats the name {name}", where)
        names.add(name)
        if choice.mode != "none" and (choice.names is None or name in choice.names):
            given, is_strict = spec["function"].get("parameters"), spec["function"].get("strict")
            make = _strict_tool if is_strict is True else _lenient_tool
            tools[name] = make(name, given, where, budget)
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


def _strict_tool(name: str, given: Any, where: str, budget: Budget) -> Tool:
    schema = read_schema(given or {}, where)
    if schema.get("type", "object") != "object":
        raise RequestError(f"{where}: the type of a tool's parameters must be object", where)
    try:
        return _tool(name, _closed_if_bare(schema), where, budget, is_strict=True)
    except SchemaError as error:
        raise unenforceable(where, error) from None


def _lenient_tool(name: str, given: Any, where: str, budget: Budget) -> Tool:
    """Takes the schema if any arguments fit it, or else its arguments' types, or else nothing."""
    if given and not isinstance(given, dict):
        try:
            given = read_schema(given, where)
        except RequestError:
            given = {"additionalProperties": True}
    schema: Schema = _closed_if_bare(given or {}) | {"type": "object"}
    listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    types = {
        key: {"type": own["type"]} if isinstance(own, dict) and own.get("type") else True
        for key, own in islice(listed.items(), MAX_OUTLINED)
    }
    for attempt in (schema, {"properties": types, "additionalProperties": True}):
        with suppress(SchemaError, RecursionError):
            return _tool(name, attempt, where, budget, is_strict=False)
    return _tool(name, True, where, request_budget(), is_strict=False)


def _closed_if_bare(schema: Schema) -> Schema:
    """A tool that has no schema, or an empty list of properties, takes no arguments."""
    said = {key for key, value in schema.items() if value not in ({}, [])}
    is_bare = "properties" in schema and said <= {"type", "title", "description", "$schema"}
    return schema | {"additionalProperties": False} if is_bare or not schema else schema


def _tool(name: str, schema: Any, where: str, budget: Budget, *, is_strict: bool) -> Tool:
    choices = Choices(schema, budget, is_lenient=not is_strict)
    objects = [x for x in choices.of(choices.root + OBJECTS) if x.kind == "object"]
    if not objects:
        raise SchemaError("no arguments fit it")
    return Tool(name, choices, [ObjectKeys.of(choices, x, closes=True) for x in objects], where)
