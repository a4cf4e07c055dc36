"""<tool_call><function=f><parameter=a>1</parameter></function></tool_call>, a line for each.

A string is written raw, and any other value as JSON. So is a string with a pattern or a format,
which only the JSON compiler can enforce.
"""

import json
import re
from collections.abc import Sequence

from sapwood.chat.calls.base import Call, CallFormat, Entry, in_tool_call_tags, more_lines
from sapwood.chat.calls.parameters import (
    Parameter,
    add_value,
    parameters_of,
    read_python_word,
    types_of,
)
from sapwood.chat.scanner import NEVER, Reading, Scanner
from sapwood.chat.tools import NAME, Tool
from sapwood.text.lark import ANY, Lark, literal, one_of, pattern
from sapwood.text.schemas import Schema

CLOSING = "</parameter>"
END = f"\n{CLOSING}\n"
RAW_END = f"\n?{CLOSING}\n"  # Models sometimes leave out the first newline.
# How a value of each type begins. Where an argument may have that type, a raw string may not.
BEGINNINGS = {
    "string": '"',
    "null": r"(?:null|None)\n",
    "boolean": r"(?:true|True|false|False)\n",
    "number": r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?\n",
    "array": r"\[",
    "object": r"\{",
}


class Qwen3Coder(CallFormat):
    """Calls as XML-like tags, with a tag for each argument."""

    marker = "<tool_call>"
    signature = "<function=probe_name>"
    head = rf"<function=(?P<name>{NAME})>\n"

    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]:
        call = lark.rule(one_of(_function(lark, tool) for tool in tools))
        return self.marked(f"{call} {more_lines(call, max_calls)}")

    def read_arguments(self, scanner: Scanner, tool: Tool) -> Reading[bool]:
        parameters = {_start(x): x for x in parameters_of(tool)}
        starts = "|".join(["</function>", *map(re.escape, parameters)])
        write, separator = scanner.write_arguments, ""
        write("{")
        while match := (yield from scanner.take(starts)):
            if (parameter := parameters.get(match[0])) is None:
                write("}")
                return True
            write(f"{separator}{json.dumps(parameter.name, ensure_ascii=False)}: ")
            raw, others = _split(parameter)
            if raw and not (yield from scanner.peek(_beginning(others))):
                write('"')
                if (yield from scanner.until(RAW_END, lambda text: write(_escaped(text)))):
                    write('"')
            elif not (yield from read_python_word(scanner)):
                yield from scanner.until(END, write)
            yield from scanner.take(RAW_END)
            separator = ", "
        return False

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            values = (
                f"<parameter={k}>\n{v if isinstance(v, str) else json.dumps(v)}{END}"
                for k, v in call.arguments.items()
            )
            return in_tool_call_tags(f"<function={call.name}>\n{''.join(values)}</function>")

        return "\n".join(map(one, calls))


def _function(lark: Lark, tool: Tool) -> str:
    # The rule is unused, but adding it reports any fault in the schema.
    lark.json(tool.parameters, tool.param)
    sequence = [literal(f"\n<function={tool.name}>\n")]
    for parameter in parameters_of(tool):
        raw, others = _split(parameter)
        values = [f"{add_value(lark, tool, others)} {literal(END)}"] if others else []
        if raw:
            body = f"({one_of(map(_raw_text, raw))} & ~{pattern(ANY + CLOSING + ANY)})"
            unlike = f" & ~{pattern(f'(?:{_beginning(others)}){ANY}')}" if others else ""
            abrupt = f"({body} & ~{pattern(ANY + END[0])}) {literal(END[1:])}"
            values.append(lark.shortest(f"({body} {literal(END)} | {abrupt}){unlike}"))
        own = lark.rule(f"{literal(_start(parameter))} {one_of(values)}")
        sequence.append(own if parameter.is_required else f"{own}?")
    return " ".join([*sequence, literal("</function>\n</tool_call>")])


def _start(parameter: Parameter) -> str:
    return f"<parameter={parameter.name}>\n"


def _split(parameter: Parameter) -> tuple[list[Schema], list[Schema]]:
    """Divides an argument's schemas into those that are written raw, and the others."""

    def is_raw(choice: Schema) -> bool:
        keys = choice.keys() - {"type"}
        is_simple = keys <= {"minLength", "maxLength"} or (
            keys == {"const"} and isinstance(choice["const"], str)
        )
        return choice.get("type") == "string" and is_simple

    choices = parameter.choices
    return [x for x in choices if is_raw(x)], [x for x in choices if not is_raw(x)]


def _raw_text(choice: Schema) -> str:
    if "const" in choice:
        return literal(choice["const"])
    least, most = (choice.get(key) for key in ("minLength", "maxLength"))
    return f"/(?s:.{{{least if type(least) is int else 0},{most if type(most) is int else ''}}})/"


def _beginning(choices: list[Schema]) -> str:
    kinds = set().union(*map(types_of, choices))
    return "|".join(regex for kind, regex in BEGINNINGS.items() if kind in kinds) or NEVER


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
