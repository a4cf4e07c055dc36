"""Formats whose arguments are one JSON object."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence

from sapwood.chat.calls.base import (
    Call,
    CallFormat,
    Entry,
    any_name,
    in_tool_call_tags,
    more,
    more_lines,
)
from sapwood.chat.token_marks import mark
from sapwood.chat.tools import NAME, Tool
from sapwood.text.lark import ITEM_SEPARATOR, KEY_SEPARATOR, Lark, literal, one_of

OBJECT_START = ("{", '"name"')


def _named_arguments(lark: Lark, tools: Sequence[Tool], key: str = '"\\"arguments\\""') -> str:
    """Lark for what follows `{"name"`, up to the closing brace."""
    return lark.rule(
        one_of(
            f"{literal(KEY_SEPARATOR, json.dumps(tool.name), ITEM_SEPARATOR)} {key} "
            f"{literal(KEY_SEPARATOR)} {lark.json(tool.parameters, tool.param)}"
            for tool in tools
        )
    )


def _object(call: Call, key: str = "arguments") -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


class Hermes(CallFormat):
    """<tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>"""

    marker = "<tool_call>"
    signature = r'<tool_call>\s*\{\s*"(name|arguments)": ?("probe_name|.{0,3}probe_key)'
    head = rf'"name": "(?P<name>{NAME})", "arguments": '

    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]:
        start, end = literal("\n", *OBJECT_START), literal("}", "\n</tool_call>")
        call = lark.rule(f"{start} {_named_arguments(lark, tools)} {end}")
        return self.marked(f"{call} {more_lines(call, max_calls)}")

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(in_tool_call_tags(_object(call)) for call in calls)


class Llama3(CallFormat):
    """{"name": "f", "parameters": {...}}; ..., perhaps after <|python_tag|>"""

    marker = None
    signature = r'"name": ?"probe_name", ?"parameters": ?\{\s*"probe_key": ?"probe_value'
    head = rf'"name": "(?P<name>{NAME})", "(?:parameters|arguments)": '

    TAG = "<|python_tag|>"
    START = r'\{\s{0,8}(?:"type": ?"function",\s{0,8})?"name"'

    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]:
        key = one_of([literal('"parameters"'), literal('"arguments"')])
        call = f'{_named_arguments(lark, tools, key)} "}}"'
        others = lark.rule(f'"}}" {more(literal("; ", *OBJECT_START), call, max_calls)}')
        tagged = f"{literal(*OBJECT_START)} {_named_arguments(lark, tools, key)} {others}"
        entries = [Entry(literal(self.TAG), re.escape(self.TAG), tagged)]
        for tool in tools:  # Untagged JSON is a call only once it has named a tool.
            name, arguments = json.dumps(tool.name), lark.json(tool.parameters, tool.param)
            rest = f"{literal(ITEM_SEPARATOR)} {key} {literal(KEY_SEPARATOR)} {arguments} {others}"
            opening = literal(*OBJECT_START, KEY_SEPARATOR, name)
            entries.append(Entry(opening, f"{self.START}: {re.escape(name)}", rest))
        return entries

    def beginning(self, tools: Sequence[Tool]) -> str:
        named = rf'{self.START}: "(?:{any_name(tools)})", "(?:parameters|arguments)": '
        return f"{re.escape(self.TAG)}|{named}"

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(_object(call, "parameters") for call in calls)


class Mistral(CallFormat):
    """[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...], or [TOOL_CALLS]f[ARGS]{...} each."""

    marker = "[TOOL_CALLS]"
    signature = r"\[TOOL_CALLS\]"
    ID = "[A-Za-z0-9]{9}"
    head = rf"{Hermes.head}|\[TOOL_CALLS\](?P<name>{NAME})(?:\[CALL_ID\]{ID})?\[ARGS\]"

    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]:
        end = rf'(/, "id": "{self.ID}"/)? "}}"'
        item = lark.rule(f"{literal(*OBJECT_START)} {_named_arguments(lark, tools)} {end}")
        listed = f'/ ?\\[/ {item} {more(literal(ITEM_SEPARATOR), item, max_calls)} "]"'
        call = lark.rule(
            one_of(
                rf'{literal(tool.name + "[")} (/CALL_ID\]{self.ID}\[/)? "ARGS]" '
                + lark.json(tool.parameters, tool.param)
                for tool in tools
            )
        )
        return self.marked(
            one_of([listed, f"{call} {more(literal(self.marker), call, max_calls)}"])
        )

    def write(self, calls: Sequence[Call]) -> str:
        return f"{mark(self.marker)}[{', '.join(map(_object, calls))}]"

    def new_id(self) -> str:
        return uuid.uuid4().hex[:9]

    def accepted_id(self, call_id: str) -> str:
        if re.fullmatch(self.ID, call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
