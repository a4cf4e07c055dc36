"""Builds a grammar in llguidance's dialect of Lark. An expression is a piece of its source."""

import json
from collections.abc import Iterable
from typing import Any

from sapwood.core.constraints import Grammar
from sapwood.text.schemas import Schema

ANY = "(?s:.*)"
ANY_TEXT = f"/{ANY}/"
# With no whitespace to choose, none can use up the token limit, and each key is forced whole.
ITEM_SEPARATOR, KEY_SEPARATOR = ", ", ": "


def literal(*texts: str) -> str:
    """Each text is a lexeme. The lexer takes the longest that it can, and never backs up."""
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

    def rule(self, expression: str) -> str:
        return self._rules.setdefault((expression, False), f"r{len(self._rules)}")

    def shortest(self, terminal: str) -> str:
        """A lexeme that ends as soon as it matches, and then wins over those that could go on."""
        return self._rules.setdefault((terminal, True), f"r{len(self._rules)}")

    def text_through(self, marker: str) -> str:
        return self.shortest(f"{ANY_TEXT} {literal(marker)}")

    def json(self, schema: Schema, param: str, whitespace: str | None = None) -> str:
        options = {
            "item_separator": "," if whitespace else ITEM_SEPARATOR,
            "key_separator": ":" if whitespace else KEY_SEPARATOR,
            "whitespace_flexible": False,
            "whitespace_pattern": whitespace,
        }
        return self._piece(param, json_schema={**schema, "x-guidance": options})

    def embed(self, source: str, param: str) -> str:
        return self._piece(param, lark_grammar=source)

    def finish(self, start: str) -> Grammar:
        pieces = list(self._pieces.values())
        if start != "@g0" or len(pieces) > 1:
            rules = [
                f"{name}{'[lazy]' if is_lazy else ''}: {body}"
                for (body, is_lazy), name in self._rules.items()
            ]
            root = {"lark_grammar": "\n".join([f"start: {start}", *rules])}
            pieces = [(self._param, root), *pieces]
        return Grammar(tuple((param, json.dumps(piece)) for param, piece in pieces))

    def _piece(self, param: str, **content: Any) -> str:
        text = json.dumps(content)
        if text not in self._pieces:
            self._pieces[text] = param, {"name": f"g{len(self._pieces)}", **content}
        return f"@{self._pieces[text][1]['name']}"
