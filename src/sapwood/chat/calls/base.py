"""What a format of tool calls must say."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sapwood.chat.scanner import Reading, Scanner
from sapwood.chat.token_marks import mark
from sapwood.chat.tools import Tool
from sapwood.text.lark import Lark, literal


class Call(NamedTuple):
    """A past call of a tool, to be written into a prompt."""

    name: str
    arguments: Mapping[str, Any]


class Entry(NamedTuple):
    """One way for a reply's calls to begin."""

    opening: str  # As Lark, cut into JSON's own lexemes so that a JSON answer can begin alike.
    pattern: str  # The same as a regex, with whatever variants a model writes unprompted.
    rest: str


class CallFormat(ABC):
    """One way that models write tool calls: its grammar, its parser and its writer."""

    marker: str | None  # Opens a call anywhere in a text. Without one, only the start can.
    signature: str  # Matches how a template writes a call of probe_name(probe_key="probe_value").
    head: str  # Matches up to a call's arguments, and has a group called `name`.

    @abstractmethod
    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]: ...

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls for a template that cannot, with the format's control tokens marked."""

    def read_arguments(self, scanner: Scanner, tool: Tool) -> Reading[bool]:
        """Reads one call's arguments. Returns False if the text ends first."""
        return scanner.json_value(scanner.write_arguments)

    def beginning(self, tools: Sequence[Tool]) -> str:
        """Matches the start of a reply that is calls, and of no answer that a schema asks for."""
        assert self.marker is not None
        return re.escape(self.marker)

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def accepted_id(self, call_id: str) -> str:
        """An id from the history, in a form that the template takes."""
        return call_id

    def marked(self, rest: str) -> list[Entry]:
        assert self.marker is not None
        return [Entry(literal(self.marker), re.escape(self.marker), rest)]


def in_tool_call_tags(text: str) -> str:
    return f"{mark('<tool_call>')}\n{text}\n{mark('</tool_call>')}"


def more(separator: str, call: str, max_calls: int) -> str:
    """Lark for the calls after the first."""
    return f"({separator} {call}){{0,{max_calls - 1}}}" if max_calls > 1 else ""


def more_lines(call: str, max_calls: int) -> str:
    """Lark for further calls, each on a new line. A newline does not commit to a call."""
    newline, separator = literal("\n"), literal("\n", "<tool_call>")
    return f"{more(separator, call, max_calls)} {newline}?" if max_calls > 1 else ""


def any_name(tools: Sequence[Tool]) -> str:
    return "|".join(re.escape(tool.name) for tool in tools)
