"""Builds a grammar in llguidance's dialect of Lark. An expression is a piece of its source."""

import json
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from sapwood.core.constraints import CHECK_PREFIX, Grammar, ValueCheck
from sapwood.text.schemas import Schema

ANY = "(?s:.*)"
ANY_TEXT = f"/{ANY}/"
NO_TEXT = r"/[^\s\S]/"


def literal(*texts: str) -> str:
    """Makes a lexeme of each text. The lexer takes the longest, and never backs up."""
    return " ".join(json.dumps(text) for text in texts if text) or '""'


def pattern(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """Collects the rules and embedded schemas of one grammar."""

    def __init__(self, param: str) -> None:
        """`param` is the field to blame when no other piece is at fault."""
        self._param = param
        self._rules: dict[tuple[str, bool], str] = {}
        self._pieces: dict[str, tuple[str, dict[str, Any]]] = {}
        self._names: dict[Hashable, str] = {}
        self._definitions: list[str] = []
        self._undefined: list[tuple[str, Callable[[], str]]] = []
        self._checks: list[ValueCheck] = []

    def rule(self, expression: str) -> str:
        return self._rules.setdefault((expression, False), f"r{len(self._rules)}")

    def recursive(self, key: Hashable, define: Callable[[], str]) -> str:
        """A rule that is defined once for each key, and whose definition may ask for itself.

        It is defined last, so that a long chain of such rules needs no deep stack.
        """
        if key not in self._names:
            self._names[key] = self.new_name()
            self._undefined.append((self._names[key], define))
        return self._names[key]

    def new_name(self) -> str:
        """For a rule that the caller will `define`."""
        return self._names.setdefault(object(), f"n{len(self._names)}")

    def define(self, definition: str) -> None:
        self._definitions.append(definition)

    def checked(self, expression: str, check: ValueCheck) -> str:
        """A rule whose text has to pass a check. Its capture is named by the check's index."""
        name = self.new_name()
        self.define(f'{name}[capture="{CHECK_PREFIX}{len(self._checks)}"]: {expression}')
        self._checks.append(check)
        return name

    def shortest(self, terminal: str) -> str:
        """A lexeme that ends as soon as it matches, and then wins over those that could go on."""
        return self._rules.setdefault((terminal, True), f"r{len(self._rules)}")

    def text_through(self, marker: str) -> str:
        """A lexeme for any text up to the first `marker`, and that marker."""
        return self.shortest(f"{ANY_TEXT} {literal(marker)}")

    def terminal(self, expression: str) -> str:
        """A lexeme made of others, which `&` and `~` can combine."""
        if (key := ("terminal", expression)) not in self._names:
            self._names[key] = f"T{len(self._names)}"
            self._definitions.append(f"{self._names[key]}: {expression}")
        return self._names[key]

    def json(self, schema: Schema, param: str) -> str:
        """Has llguidance compile the schema of a scalar."""
        return self._piece(
            param, json_schema=schema | {"x-guidance": {"whitespace_flexible": False}}
        )

    def embed(self, source: str, param: str) -> str:
        return self._piece(param, lark_grammar=source)

    def finish(self, start: str) -> Grammar:
        """The grammar whose root is the expression `start`."""
        while self._undefined:
            name, define = self._undefined.pop()
            self.define(f"{name}: {define()}")
        pieces = list(self._pieces.values())
        if start != "@g0" or len(pieces) > 1:  # A lone embedded grammar needs no root.
            rules = [
                f"{name}{'[lazy]' if is_lazy else ''}: {body}"
                for (body, is_lazy), name in self._rules.items()
            ]
            root = {"lark_grammar": "\n".join([f"start: {start}", *rules, *self._definitions])}
            pieces = [(self._param, root), *pieces]
        return Grammar(tuple((param, json.dumps(x)) for param, x in pieces), tuple(self._checks))

    def _piece(self, param: str, **content: Any) -> str:
        text = json.dumps(content)
        if text not in self._pieces:
            self._pieces[text] = param, {"name": f"g{len(self._pieces)}", **content}
        return f"@{self._pieces[text][1]['name']}"
