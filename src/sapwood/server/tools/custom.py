"""A custom tool takes one text. Models are trained on functions, so it becomes one."""

import json
import re
from typing import Any

from sapwood.core.errors import RequestError
from sapwood.server.tools.lark_regex import lark_as_regex
from sapwood.text.schemas import MAX_PATTERN_CHARS

INPUT = "input"  # The function's only argument.
SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}
# The inside of a JSON string, up to its end or to an escape that has not all come yet.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+'
)
_OPENING = re.compile(r'[^:]*:\s*"')


def shown_parameters(input_format: Any, param: str) -> dict[str, Any]:
    """The function's parameters as the prompt shows them, with the grammar as a description."""
    description = "The tool's whole input, as plain text."
    if grammar := _grammar(input_format, param):
        description += f" It must match this {SYNTAXES[grammar[0]]}:\n{grammar[1]}"
    return _parameters({"description": description})


def enforced_parameters(input_format: Any, param: str) -> dict[str, Any]:
    """The parameters with the grammar as a pattern, which holds however a model quotes strings."""
    syntax, source = _grammar(input_format, param) or (None, None)
    room = MAX_PATTERN_CHARS - len("^(?:)$")
    regex = lark_as_regex(source, room, param) if source and syntax == "lark" else source
    keywords = {} if regex is None or len(regex) > room else {"pattern": f"^(?:{regex})$"}
    return _parameters(keywords) | {"additionalProperties": False}


def _parameters(keywords: dict[str, str]) -> dict[str, Any]:
    properties = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT]}


def _grammar(input_format: Any, param: str) -> tuple[str, str] | None:
    match input_format:
        case None | {"type": "text"}:
            return None
        case {"syntax": "lark" | "regex" as syntax, "definition": str(source)} | {
            "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(source)}
        } if source:
            return syntax, source
    raise RequestError(f"the format of {param} must be text, or a lark or regex grammar", param)


class InputReader:
    """Takes a custom tool's input out of its function's arguments, as they stream."""

    def __init__(self) -> None:
        self.text = ""
        self._unread, self._is_open = "", False

    def feed(self, arguments: str) -> str:
        """Returns what the next piece of the arguments adds to `text`."""
        self._unread += arguments
        if not self._is_open and (opening := _OPENING.match(self._unread)):
            self._unread, self._is_open = self._unread[opening.end() :], True
        if not self._is_open or not (whole := _WHOLE_CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        self.text += (added := str(json.loads(f'"{whole[0]}"', strict=False)))
        return added
