"""A tool's schema taken apart, for formats that write each argument by itself."""

import copy
import json
from dataclasses import dataclass
from typing import Any

from sapwood.chat.scanner import Reading, Scanner
from sapwood.chat.tools import Tool
from sapwood.core.errors import RequestError
from sapwood.text.lark import Lark, literal, one_of
from sapwood.text.schemas import Schema, members, subschemas

TYPES = ("string", "null", "boolean", "number", "array", "object")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# Keywords that tie one argument to another, or that allow arguments with no name.
SPANS_ARGUMENTS = (
    *("anyOf", "oneOf", "allOf", "$ref", "enum", "const"),
    *("minProperties", "maxProperties", "patternProperties"),
)
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
MAX_CHOICES = 256  # An argument with more choices is left as one schema.


@dataclass(frozen=True)
class Parameter:
    """One argument of a tool, and the schemas that its value may fit."""

    name: str
    is_required: bool
    # The value fits any of these schemas. Where possible, each is of one type or one constant.
    choices: list[Schema]


def parameters_of(tool: Tool) -> list[Parameter]:
    schema = root = tool.parameters
    if "$ref" in root and not root.keys() & {"properties", "required", *SPANS_ARGUMENTS} - {"$ref"}:
        schema = _target(root, root) or root
    for keyword in SPANS_ARGUMENTS:
        if keyword in schema:
            raise RequestError(
                f"{tool.param} cannot be enforced: this model writes each argument by itself, "
                f"and the schema has {keyword} at its top",
                tool.param,
            )
    required = listed if isinstance(listed := schema.get("required"), list) else []
    extra = schema.get("additionalProperties", True)
    properties = {str(name): extra for name in required} | members(schema, "properties")
    order = dict.fromkeys([*members(schema, "properties"), *properties])
    return [
        Parameter(name, name in required, choices)
        for name in order
        if (choices := _choices(properties[name], root, []))
    ]


def add_value(lark: Lark, tool: Tool, choices: list[Schema]) -> str:
    """Adds a rule for an argument's value: JSON, or Python's spelling of a bare constant."""
    schema: Schema = {"anyOf": choices}
    if '"$ref"' in json.dumps(choices):  # References need the whole schema beside them.
        schema = copy.deepcopy({"$defs": {"tool": tool.parameters}}) | copy.deepcopy(schema)
        for each in subschemas(schema):
            if isinstance(target := each.get("$ref"), str) and target.startswith("#"):
                each["$ref"] = f"#/$defs/tool{target[1:]}"
    words = ["True", "False"] if {"type": "boolean"} in choices else []
    words += ["None"] if {"type": "null"} in choices else []
    return one_of([lark.json(schema, tool.param), *map(literal, words)])


def read_python_word(scanner: Scanner) -> Reading[bool]:
    if word := (yield from scanner.take("|".join(PYTHON_WORDS))):
        scanner.write_arguments(PYTHON_WORDS[word[0]])
    return word is not None


def types_of(choice: Schema) -> set[str]:
    """The JSON types that a schema may allow."""
    kind = choice.get("type")
    return {"number"} if kind == "integer" else {kind} if isinstance(kind, str) else set(TYPES)


def _choices(given: Any, root: Schema, seen: list[Any]) -> list[Schema]:
    if given is False:
        return []
    schema = {k: v for k, v in given.items() if k not in NOTES} if isinstance(given, dict) else {}
    seen.append(given)
    if len(seen) > MAX_CHOICES:
        return [schema]
    if schema.keys() == {"$ref"} and (target := _target(schema, root)):
        return _choices(target, root, seen)
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [x for each in schema["anyOf"] for x in _choices(each, root, seen)]

    kinds = schema.get("type", list(TYPES) if not schema else None)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_plain = schema.keys() - {"type"} in ({"const"}, {"enum"}) and kinds in (None, "string")
    if is_plain and isinstance(values, list) and all(isinstance(x, str) for x in values):
        return [{"type": "string", "const": value} for value in values]
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]


def _target(schema: Schema, root: Schema) -> Schema:
    """What a plain local $ref points to, or else nothing."""
    first, *path = str(schema["$ref"]).split("/")
    found = root if first == "#" else {}
    for key in path:
        found = members(found, key)
    return found
