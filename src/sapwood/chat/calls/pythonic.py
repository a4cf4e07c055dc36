"""[f(a=1, b="x"), g()]. Values are JSON, which Python reads too."""

import json
import re
from collections.abc import Sequence

from sapwood.chat.calls.base import Call, CallFormat, Entry, any_name, more
from sapwood.chat.calls.parameters import add_value, parameters_of, read_python_word
from sapwood.chat.scanner import Reading, Scanner
from sapwood.chat.tools import NAME, Tool
from sapwood.text.lark import Lark, literal, one_of


class Pythonic(CallFormat):
    """[f(a=1, b="x"), g()], at the start of a reply."""

    marker = None
    signature = r"probe_name\(probe_key="
    head = rf"(?:\[|, )(?P<name>{NAME})\("

    def entries(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> list[Entry]:
        arguments = {tool.name: _arguments(lark, tool) for tool in tools}
        call = lark.rule(one_of(f"{literal(name + '(')} {x}" for name, x in arguments.items()))
        end = lark.rule(f'{more(literal(", "), call, max_calls)} "]"')
        return [
            Entry(literal("[", f"{name}("), re.escape(f"[{name}("), f"{own} {end}")
            for name, own in arguments.items()
        ]

    def beginning(self, tools: Sequence[Tool]) -> str:
        return rf"\[(?:{any_name(tools)})\("

    def read_arguments(self, scanner: Scanner, tool: Tool) -> Reading[bool]:
        keys = [re.escape(f"{x.name}=") for x in parameters_of(tool)]
        separator = ""
        scanner.write_arguments("{")
        while match := (yield from scanner.take("|".join([r"\)", *(separator + x for x in keys)]))):
            if match[0] == ")":
                scanner.write_arguments("}")
                return True
            name = json.dumps(match[0][len(separator) : -1], ensure_ascii=False)
            scanner.write_arguments(f"{separator}{name}: ")
            if not (yield from read_python_word(scanner)):
                yield from scanner.json_value(scanner.write_arguments)
            separator = ", "
        return False

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return f"[{', '.join(map(one, calls))}]"


def _arguments(lark: Lark, tool: Tool) -> str:
    """Lark for a tool's arguments. `first` has no comma before it, and `later` has one."""
    # The rule is unused, but adding it reports any fault in the schema.
    lark.json(tool.parameters, tool.param)
    first = later = literal(")")
    for parameter in reversed(parameters_of(tool)):
        own = f"{literal(parameter.name + '=')} {add_value(lark, tool, parameter.choices)} {later}"
        first = lark.rule(own if parameter.is_required else f"{own} | {first}")
        later = lark.rule(f'", " {own}' if parameter.is_required else f'", " {own} | {later}')
    return first
