"""Checks a JSON schema against the limits, and readies it for llguidance."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.core.errors import RequestError, first_line

Schema = dict[str, Any]

MAX_SCHEMA_CHARS = 256 << 10
MAX_DEPTH = 64
MAX_SUBSCHEMAS = 5000
MAX_PROPERTIES = 500  # Compiling an object takes time that grows with the square of this.
MAX_PATTERN_CHARS = 4096

HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
COMBINES_SCHEMAS = ("anyOf", "oneOf", "allOf")
NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
OPENS_OBJECT = {"patternProperties", "minProperties", "$ref", *COMBINES_SCHEMAS}
ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# llguidance refuses these keywords, even with the values that demand nothing.
DEMANDS_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
}


def read_json_object(given: object, param: str) -> dict[str, Any]:
    """A copy, within the limits, of an object or of its JSON."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False, default=_map)
        if len(text) > MAX_SCHEMA_CHARS:
            raise _over(param, f"{len(text)} characters", MAX_SCHEMA_CHARS)
        value = json.loads(text)
    except RecursionError:
        raise _over(param, "too many levels of nesting", MAX_DEPTH) from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"{param} is not valid JSON: {first_line(error)}", param) from None
    if not isinstance(value, dict):
        raise RequestError(f"{param} must be a JSON object", param)
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for values in inner for x in values if isinstance(x, dict | list)]
    if level:
        raise _over(param, "too many levels of nesting", MAX_DEPTH)
    return value


def read_schema(given: object, param: str) -> Schema:
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    root = read_json_object({} if given is True else given, param)
    for count, schema in enumerate(subschemas(root), 1):
        if count > MAX_SUBSCHEMAS:
            raise _over(param, "too many subschemas", MAX_SUBSCHEMAS)
        if len(properties := members(schema, "properties")) > MAX_PROPERTIES:
            raise _over(param, f"an object with {len(properties)} properties", MAX_PROPERTIES)
        for pattern in (schema.get("pattern"), *members(schema, "patternProperties")):
            check_pattern(pattern if isinstance(pattern, str) else "", param)
        # The standard makes a format a note, which a reader may ignore.
        if isinstance(schema.get("format"), str) and schema["format"] not in ENFORCED_FORMATS:
            del schema["format"]
        for keyword, values in DEMANDS_NOTHING.items():
            if schema.get(keyword, ...) in values:
                del schema[keyword]
    return root


def check_pattern(pattern: str, param: str) -> str:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise _over(param, f"a pattern of {len(pattern)} characters", MAX_PATTERN_CHARS)
    return pattern


def subschemas(schema: object) -> Iterator[Schema]:
    """Yields a schema and every schema within it. A caller may edit each as it comes."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in (*HOLDS_SCHEMAS, *COMBINES_SCHEMAS):
            yield from subschemas(schema.get(keyword))
        for keyword in NAMES_SCHEMAS:
            yield from subschemas(list(members(schema, keyword).values()))


def members(schema: Schema, keyword: str) -> dict[str, Any]:
    """The object that a keyword holds. Empty if it holds another type, which llguidance reports."""
    return value if isinstance(value := schema.get(keyword), dict) else {}


def close_objects(root: Schema) -> Schema:
    """Allows only the listed properties, wherever one schema alone describes an object."""
    schemas = list(subschemas(root))
    if any("allOf" in x or ("properties" in x and x.keys() & OPENS_OBJECT) for x in schemas):
        schemas = [root]  # Two lists may describe one object, and each would shut out the other.
    for schema in schemas:
        listed, required = members(schema, "properties"), schema.get("required", [])
        is_whole = isinstance(required, list) and all(str(name) in listed for name in required)
        if listed and is_whole and not schema.keys() & OPENS_OBJECT:
            schema.setdefault("additionalProperties", False)
    return root


def _map(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _over(param: str, problem: str, limit: int) -> RequestError:
    return RequestError(f"{param} has {problem}; the limit is {limit}", param)
