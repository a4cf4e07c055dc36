"""Rewrites a Lark grammar as one regular expression, which can then hold inside a quoted string.

It matches all that the grammar does. It matches nothing else unless the grammar nests without
bound: nesting is written out as deep as there is room for, and any text may come below that.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from sapwood.core.errors import RequestError

ANYTHING = r"[\s\S]*"
MAX_LEVELS = 32
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
# The terminals that `%import common.NAME` brings.
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"(?:{_FLOAT}|[0-9]+)",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_LEXEMES = re.compile(
    rf"""(?P<head>^[ \t]*+(?:[?!]?(?P<defined>\w++)(?:\.-?\d+)?[ \t]*+:|%ignore\b))
    |%import[ \t]+common[ \t]*
        (?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|\((?P<many>[\w ,]+)\))
    |(?P<blank>[ \t\r]+|\n|(?://|\#).*|->[ \t]*\w+)
    |(?P<range>{_STRING}[ \t]*\.\.[ \t]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:[^/\\\n]|\\.)++/[isu]*)
    |(?P<repeat>[*+?]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{(?:\d+(?:,[ ]*\d*)?|,[ ]*\d+)\}})
    |(?P<name>\w+)
    |(?P<mark>[|()\[\]])
    |(?P<other>.+)""",
    re.MULTILINE | re.VERBOSE,
)


class RuleName(NamedTuple):
    """A use of a rule or a terminal."""

    text: str


class Group(NamedTuple):
    """Any one of some sequences, repeated as a regex's suffix says."""

    options: "list[list[Item]]"
    suffix: str = ""


Item: TypeAlias = str | RuleName | Group  # A string is a regex.


class _TooLongError(Exception):
    """The regular expression has outgrown its room."""


def lark_as_regex(source: str, room: int, param: str) -> str | None:
    """None if even the grammar's outermost level takes over `room` characters."""
    try:
        rules, ignored = _parse(source)
        return _Writer(rules, ignored, room).deepest()
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the grammar of {param} is not usable: {error}", param) from None


def _parse(source: str) -> tuple[dict[str, Group], list[Item]]:
    """The rules and terminals by name, and what may come between terminals."""
    statements: list[tuple[str | None, list[re.Match[str]]]] = []
    rules: dict[str, Group] = {}
    for lexeme in _LEXEMES.finditer(source):
        if lexeme["head"]:
            statements.append((lexeme["defined"], []))
        elif imported := lexeme["one"] or lexeme["many"]:
            for name in imported.replace(",", " ").split():
                if name not in COMMON:
                    raise ValueError(f"there is no common.{name:.40}")
                rules[lexeme["alias"] or name] = Group([[COMMON[name]]])
        elif not lexeme["blank"]:
            if lexeme["other"] or not statements:
                raise ValueError(f"{lexeme[0]!r:.40} is not understood")
            statements[-1][1].append(lexeme)
    groups = [(name, _group(iter(lexemes), "")) for name, lexemes in statements]
    rules |= {name: _without_end_recursion(name, group) for name, group in groups if name}
    return rules, [group for name, group in groups if not name]


def _group(lexemes: Iterator[re.Match[str]], closing: str) -> Group:
    options: list[list[Item]] = [[]]
    for lexeme in lexemes:
        text, items = lexeme[0], options[-1]
        if text == closing:
            return Group(options, "?" * (closing == "]"))
        if text == "|":
            options.append([])
        elif text in ("(", "["):
            items.append(_group(lexemes, ")" if text == "(" else "]"))
        elif lexeme["repeat"] and items:
            counts = re.sub(r"[~{}\s]", "", text).replace("..", ",")
            suffix = text if len(text) == 1 else f"{{{'0' * counts.startswith(',')}{counts}}}"
            items[-1] = Group([[items[-1]]], suffix)
        elif lexeme["name"]:
            items.append(RuleName(text))
        else:
            items.append(_terminal(lexeme))
    if closing:
        raise ValueError(f"a {closing!r} is missing")
    return Group(options)


def _terminal(lexeme: re.Match[str]) -> str:
    text = lexeme[0]
    if lexeme["regex"]:
        regex, _, flags = text[1:].rpartition("/")
        return f"(?{flags.replace('u', '')}:{regex})"
    if not (strings := [_escaped(x) for x in re.findall(_STRING, text)]):
        raise ValueError(f"{text!r:.40} is out of place")
    if lexeme["range"]:
        return f"[{'-'.join(strings)}]"
    return f"(?i:{strings[0]})" if text.endswith("i") else strings[0]


def _escaped(quoted: str) -> str:
    """A Lark string as a regex. Its escapes are JSON's, and \\xNN."""
    as_json = re.sub(r"\\(.)", lambda x: r"\u00" if x[1] == "x" else x[0], quoted)
    text = json.loads(as_json, strict=False)
    return re.sub(r"[-\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


def _without_end_recursion(name: str, group: Group) -> Group:
    """A rule that begins or ends with itself is a repetition, which needs no depth."""
    own = [RuleName(name)]
    places: dict[tuple[bool, bool], list[list[Item]]] = {}
    for items in group.options:
        begins, ends = items[:1] == own, items[1:][-1:] == own
        places.setdefault((begins, ends), []).append(items[begins : len(items) - ends])
    if not (plain := places.pop((False, False), None)) or not places:
        return group
    before, after = (Group(places.get(x, []), "*") for x in ((False, True), (True, False)))
    operand: list[Item] = [before, Group(plain), after]
    more = [[Group(between), *operand]] if (between := places.get((True, True))) else []
    return Group([[*operand, Group(more, "*")]])


class _Writer:
    """Writes each rule once a level. Within itself, a rule is its text of the level before."""

    def __init__(self, rules: dict[str, Group], ignored: list[Item], room: int) -> None:
        self._rules, self._ignored, self._room = rules, Group([[x] for x in ignored], "*"), room
        self._level: dict[str, str] = {}
        self._previous: dict[str, str] = {}

    def deepest(self) -> str | None:
        best = None
        with suppress(_TooLongError):
            for _ in range(MAX_LEVELS):
                self._previous, self._level = self._level, {}
                gap = self._write(self._ignored, "")
                regex = gap + self._rule("start", gap)
                if regex == best or len(regex) > self._room:
                    break
                best = regex
        return best

    def _write(self, item: Item, gap: str) -> str:
        """`gap` follows each terminal."""
        if isinstance(item, str):
            return item + gap
        if isinstance(item, RuleName):
            is_terminal = item.text.isupper()
            return self._rule(item.text, "") + gap if is_terminal else self._rule(item.text, gap)
        options, size = [], 0
        for items in item.options:
            pieces = []
            for each in items:
                pieces.append(self._write(each, gap))
                if (size := size + len(pieces[-1])) > self._room:
                    raise _TooLongError
            options.append("".join(pieces))
        text = "|".join(options)
        return f"(?:{text}){item.suffix}" if text and (item.suffix or options[1:]) else text

    def _rule(self, name: str, gap: str) -> str:
        if name not in self._rules:
            raise ValueError(f"{name!r:.40} is not defined")
        if name not in self._level:
            self._level[name] = self._previous.get(name, ANYTHING)
            self._level[name] = self._write(self._rules[name], gap)
        return self._level[name]
