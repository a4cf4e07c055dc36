"""The two ways to write a call's arguments: as one object, or each by itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from sapwood.chat.scanner import ReplyScanner
from sapwood.chat.tools import Tool
from sapwood.text.any_order import in_any_order
from sapwood.text.json_schema.choice import ANY_VALUE, Choice, Terms
from sapwood.text.json_schema.objects import ObjectKeys
from sapwood.text.lark import ANY, NO_TEXT, Lark, literal, one_of, pattern
from sapwood.text.literals import Syntax, as_json, read_literal, read_raw_string
from sapwood.text.scanner import NEVER, Reading
from sapwood.text.values import ValueGrammar

KEY = "$key"  # In a `Spelling`, stands for the argument's name.
NEWLINE = r"\n"
OTHER_KEY = r"[A-Za-z0-9_$][A-Za-z0-9_.$-]*"  # A name that the schema allows but does not list.
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
PLAIN_CHOICES = [*ANY_VALUE.values(), Choice("number", step=Fraction(1))]  # A type, and no more.
# How a value of each type begins. END stands for the first character after a value.
BEGINNINGS = {
    "string": '"',
    "null": "(?:null|None)END",
    "boolean": "(?:true|True|false|False)END",
    "integer": "-?[0-9]+END",
    "number": r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?END",
    "array": r"\[",
    "object": r"\{",
}


@dataclass(frozen=True)
class ObjectArguments:
    """All of the arguments as one JSON object."""

    syntax: Syntax = Syntax()  # noqa: RUF009

    def grammar(self, lark: Lark, tool: Tool, following: str) -> str:
        return _values(lark, tool, self.syntax).any_of([x.choice for x in tool.objects], tool.terms)

    def read(self, scanner: ReplyScanner, tool: Tool, following: str) -> Reading[bool]:
        return scanner.json_object(scanner.write_arguments)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.syntax.write(dict(arguments))


@dataclass(frozen=True)
class Spelling:
    """What surrounds a value of some types. A raw value is a string with no escapes."""

    types: frozenset[str]
    opening: str = ""
    closing: str = ""
    is_raw: bool = False

    def for_key(self, name: str) -> "Spelling":
        return replace(
            self, opening=self.opening.replace(KEY, name), closing=self.closing.replace(KEY, name)
        )

    @property
    def ends_at_marker(self) -> bool:
        """A lone quote is no marker, since a raw value may well hold one."""
        return len(self.closing.strip()) > 1


Spellings = dict[Spelling, list[Choice]]  # The choices that each may write.


@dataclass(frozen=True)
class NamedArguments:
    """`lead`, then each name with `after_key` and its value, then `trail`. Or else `empty`."""

    lead: str
    after_key: str
    separator: str
    spellings: tuple[Spelling, ...]  # The first for each type is the one that is written.
    syntax: Syntax = Syntax(has_python_words=True)  # noqa: RUF009
    trail: str = ""
    empty: str = ""

    def grammar(self, lark: Lark, tool: Tool, following: str) -> str:
        """`following` is the text that comes after the arguments."""
        values = _values(lark, tool, self.syntax)
        return one_of(self._object(values, tool, keys, following) for keys in tool.objects)

    def _object(self, values: ValueGrammar, tool: Tool, keys: ObjectKeys, following: str) -> str:
        lark, (read_named, read_others) = values.lark, tool.arguments
        if unchecked := keys.choice.unchecked + keys.unchecked:
            values.give_up(
                f"this model writes each argument by itself, and the schema has {unchecked[0]} "
                "at its top"
            )
        if any(KEY in x.opening + x.closing for x in self.spellings):
            keys = keys._replace(others=[])

        def named(name: str, terms: Terms) -> str:
            value = self._value(values, terms, read_named[name], name, following)
            return f"{literal(name + self.after_key)} {value}"

        def other(key: Choice, terms: Terms) -> str:
            name = f"({pattern(OTHER_KEY)} & {values.raw_string(key)})"
            lexeme = lark.terminal(f"{name} {literal(self.after_key)}")
            return f"{lexeme} {self._value(values, terms, read_others, '', following)}"

        members = keys.members(named, other)
        options = [literal(self.empty)] * members.may_be_none
        if members.may_be_some:
            listed = in_any_order(lark, members, literal(self.separator), literal(self.trail))
            options.append(f"{literal(self.lead)} {listed}")
        return one_of(options or [NO_TEXT])

    def _value(
        self, values: ValueGrammar, terms: Terms, read_as: list[Choice], name: str, following: str
    ) -> str:
        """`read_as` are the choices that the reader knows, from all of the tool's objects."""
        spellings = self._spellings_for(values.choices_of(terms), name)
        read = self._spellings_for(read_as, name)
        options = [
            self._raw_value(values, x, spellings, read, following)
            if x.is_raw
            else f"{literal(x.opening)} {values.any_of(own, terms)} {literal(x.closing)}"
            for x, own in spellings.items()
        ]
        return one_of(options or [NO_TEXT])

    def _raw_value(
        self,
        values: ValueGrammar,
        raw: Spelling,
        spellings: Spellings,
        read: Spellings,
        following: str,
    ) -> str:
        lark, end, closing = values.lark, self._end(raw, following), literal(raw.closing)
        strings = one_of(map(values.raw_string, spellings[raw]))
        text = f"({strings} & ~{pattern(ANY + end + ANY)})"
        endings = [f"{text} {closing}"]
        if raw.closing.startswith("\n"):
            endings.append(f"({text} & ~{pattern(ANY + NEWLINE)}) {literal(raw.closing[1:])}")
        whole = f"({literal(raw.opening)} {one_of(endings)})"
        # A lexeme that could still be raw text would outrun any other kind of value.
        unlike = [re.escape(x.opening) for x in read if x.opening > raw.opening]
        plain = [x for x in self._rivals(raw, spellings) if x in PLAIN_CHOICES]
        if checked := [x for x in self._rivals(raw, read) if x not in plain]:
            unlike.append(f"{re.escape(raw.opening)}(?:{_beginning(checked, raw)})")
        if not raw.ends_at_marker:  # The lexer takes all that it can, up to a quote that ends it.
            unlike.append(f".{ANY}{end}")
        whole += "".join(f" & ~{pattern(start + ANY)}" for start in unlike)
        return lark.shortest(whole) if raw.ends_at_marker else lark.terminal(whole)

    def read(self, scanner: ReplyScanner, tool: Tool, following: str) -> Reading[bool]:
        properties, extra = tool.arguments
        names = "|".join([*map(re.escape, sorted(properties, key=len, reverse=True)), OTHER_KEY])
        key = f"(?P<key>{names}){re.escape(self.after_key)}"
        write, before, ending = scanner.write_arguments, self.lead, self.empty
        write("{")
        comma = ""
        while found := (yield from scanner.take(re.escape(before) + key)):
            write(f"{comma}{json.dumps(name := found['key'], ensure_ascii=False)}: ")
            spellings = self._spellings_for(properties.get(name, extra), name)
            if not (yield from self._read_value(scanner, spellings, following)):
                return False
            before, ending, comma = self.separator, self.trail, ", "
        if not (yield from scanner.peek(re.escape(ending + following.rstrip()))):
            return False
        yield from scanner.take(re.escape(ending))
        write("}")
        return True

    def _read_value(
        self, scanner: ReplyScanner, spellings: Spellings, following: str
    ) -> Reading[bool]:
        write = scanner.write_arguments
        for spelling in sorted(spellings, key=lambda x: (-len(x.opening), not x.is_raw)):
            if (yield from scanner.take(re.escape(spelling.opening))):
                break
        else:
            return False
        if not spelling.is_raw:
            is_whole = yield from read_literal(scanner, self.syntax, write)
            return is_whole and bool((yield from scanner.take(re.escape(spelling.closing))))
        end, rivals = self._end(spelling, following, peeks=True), self._rivals(spelling, spellings)
        if not (yield from scanner.peek(_beginning(rivals, spelling))):
            return (yield from read_raw_string(scanner, end, write))
        pieces: list[str] = []  # Only the whole text can say whether it is a string.
        if is_whole := (yield from scanner.until(end, pieces.append)):
            yield from scanner.take(end)
            write(as_json(self.syntax, "".join(pieces)))
        return is_whole

    def write(self, arguments: Mapping[str, Any]) -> str:
        def one(name: str, value: Any) -> str:
            own = next(
                x for x in self.spellings if TYPE_NAMES.get(type(value), "object") in x.types
            )
            own = own.for_key(name)
            text = value if own.is_raw else self.syntax.write(value)
            return f"{name}{self.after_key}{own.opening}{text}{own.closing}"

        pairs = self.separator.join(one(*pair) for pair in arguments.items())
        return f"{self.lead}{pairs}{self.trail}" if arguments else self.empty

    def _spellings_for(self, choices: list[Choice], name: str) -> Spellings:
        """The choices that each spelling may write."""
        found: Spellings = {}
        for choice in choices:
            types, is_string = _types_of(choice), choice.kind == "string"
            own = [x for x in self.spellings if x.types & types and (is_string or not x.is_raw)]
            for x in own or [x for x in self.spellings if "object" in x.types]:
                found.setdefault(x.for_key(name), []).append(choice)
        return found

    @staticmethod
    def _rivals(raw: Spelling, spellings: Spellings) -> list[Choice]:
        """The choices that are not raw, and that nothing around them tells from a raw string."""
        alike = (own for x, own in spellings.items() if not x.is_raw and x.opening == raw.opening)
        return [choice for own in alike for choice in own]

    def _end(self, raw: Spelling, following: str, *, peeks: bool = False) -> str:
        """Matches the end of a raw value. A lone quote ends it only if what follows fits."""
        if raw.ends_at_marker:
            # Models sometimes leave out a newline before the closing tag.
            return "\n?" * raw.closing.startswith("\n") + re.escape(raw.closing.removeprefix("\n"))
        nexts = "|".join(re.escape(x[:1]) for x in (self.separator, self.trail + following) if x)
        return re.escape(raw.closing) + (f"(?={nexts})" if peeks else f"(?:{nexts})")


def _beginning(choices: list[Choice], raw: Spelling) -> str:
    types = set().union(*map(_types_of, choices))
    found = "|".join(regex for kind, regex in BEGINNINGS.items() if kind in types)
    return found.replace("END", re.escape(raw.closing[:1])) or NEVER


def _types_of(choice: Choice) -> set[str]:
    """Integers are a type apart from other numbers."""
    if choice.kind != "number":
        return {choice.kind}
    return {"integer"} if choice.is_integer else {"integer", "number"}


def _values(lark: Lark, tool: Tool, syntax: Syntax) -> ValueGrammar:
    return ValueGrammar(lark, tool.choices, tool.param, syntax, closes=True)
