"""One way to write a reply's calls, as the text around their names and arguments."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood.chat.calls.arguments import NamedArguments, ObjectArguments
from sapwood.chat.parts import Part
from sapwood.chat.scanner import ReplyScanner
from sapwood.chat.tools import NAME, Tool
from sapwood.text.lark import ANY, Lark, literal, one_of, pattern
from sapwood.text.scanner import Reading

GAP = r"\s{0,4}"  # Whitespace that may come before a call, and is dropped.
# What each slot in a format's text matches. The model's own ids and indices are not kept.
SLOTS = {"$name": NAME, "$id": r"[A-Za-z0-9_.:-]{1,64}", "$index": "[0-9]{1,4}"}
_SLOT = re.compile(r"(\$name|\$id|\$index)")
_JSON_LEXEME = re.compile(r'"[^"]*"|, |: |[\w.:/-]+|.', re.DOTALL)

Texts = tuple[str, ...]  # Spellings of one thing. The first is the one that is written.


class Call(NamedTuple):
    """A past call of a tool, to be written into a prompt."""

    name: str
    arguments: Mapping[str, Any]


def to_regex(texts: Texts, name: str = NAME) -> str:
    """Matches any of the spellings. `name` is a regex for a tool's name."""
    slots = SLOTS | {"$name": name}
    spelled = ("".join(slots.get(x) or re.escape(x) for x in _SLOT.split(text)) for text in texts)
    return f"(?:{'|'.join(spelled)})"


@dataclass(frozen=True)
class CallFormat:
    """Calls are: marker, opening, head, arguments, tail, (separator, head, ..., tail)*, closing."""

    # Opens calls anywhere in a text. Without one, it takes the opening and a whole head.
    marker: str
    opening: Texts
    head: Texts  # Begins with $name.
    arguments: ObjectArguments | NamedArguments
    tail: Texts = ("",)
    separator: Texts = ()  # With none, a reply has one call.
    closing: str = ""
    follows_text: bool = False  # Without a marker, calls otherwise open only at a reply's start.

    def trigger(self, names: Iterable[str]) -> str:
        """Matches the text that commits a reply to calls."""
        if self.marker:
            return re.escape(self.marker)
        name = f"(?:{'|'.join(map(re.escape, names))})"
        return to_regex(tuple(x.lstrip() for x in self.opening)) + to_regex(self.head, name)

    @property
    def is_anywhere(self) -> bool:
        return bool(self.marker) or self.follows_text

    def grammar(self, lark: Lark, tools: Sequence[Tool], max_calls: int) -> tuple[str, str]:
        """Two expressions: a reply of only calls, and one of free text and then calls."""
        arguments = {tool.name: self._after_head(lark, tool) for tool in tools}
        heads = {name: pattern(to_regex(self.head, re.escape(name))) for name in arguments}
        call = lark.rule(" | ".join(f"{heads[name]} {x}" for name, x in arguments.items()))
        rest = lark.rule(self._after_call(call, max_calls))
        if self.marker:
            calls = lark.rule(f"{pattern(to_regex(self.opening))} {call} {rest}")
            return f"{literal(self.marker)} {calls}", f"{lark.text_through(self.marker)} {calls}"
        lead, whole, in_text = ANY if self.follows_text else GAP, [], []
        for tool in tools:
            calls = f"{arguments[tool.name]} {rest}"
            in_text.append(f"{lark.shortest(pattern(lead + self.trigger([tool.name])))} {calls}")
            whole.append(f"{self._start(tool.name)} {calls}")
        return one_of(whole), one_of(in_text)

    def _start(self, name: str) -> str:
        """The first call's start. JSON's own lexemes let an answer in JSON begin alike."""
        starts = tuple(a + b.replace("$name", name) for a in self.opening for b in self.head)
        if any(_SLOT.search(x) or not x.startswith(("{", "[")) for x in starts):
            return pattern(to_regex(starts))
        return one_of(literal(*_JSON_LEXEME.findall(x)) for x in starts)

    def _after_head(self, lark: Lark, tool: Tool) -> str:
        arguments = self.arguments.grammar(lark, tool, self._following(tool))
        return lark.rule(f"{arguments} {pattern(to_regex(self.tail, re.escape(tool.name)))}")

    def _after_call(self, call: str, max_calls: int) -> str:
        is_open_ended = not self.closing.strip()
        closing = literal(self.closing) if is_open_ended else pattern(to_regex((self.closing,)))
        if not self.separator or max_calls == 1:
            return literal() if is_open_ended else closing
        separator = pattern(to_regex(self.separator))
        if is_open_ended and (gap := re.match(r"\n*", self.separator[0])) is not None:
            # A newline does not commit the model to another call.
            words = tuple(x.removeprefix(gap[0]) for x in self.separator)
            marker = self.marker if all(x.startswith(self.marker) for x in words) else ""
            words = tuple(x.removeprefix(marker) for x in words)
            separator = f"{literal(gap[0], marker)} {pattern(to_regex(words))}"
            closing = one_of(dict.fromkeys([literal(), closing, literal(gap[0])]))
        elif self.separator[0][:3] == self.closing[:3]:
            # What both begin with would be forced, and so a marker would be spelled out in pieces.
            closing = f'"\\n"? {closing}'
        return f"({separator} {call}){{0,{max_calls - 1}}} {closing}"

    def _following(self, tool: Tool) -> str:
        return _SLOT.split(self.tail[0].replace("$name", tool.name))[0]

    def head_regex(self, before: Texts) -> str:
        """Matches from the end of a marker or a call to the arguments, with a group `name`."""
        heads = tuple(x.removeprefix("$name") for x in self.head)
        ending = r"(?=[^A-Za-z0-9_.:/-])" if "" in heads else ""
        return f"{to_regex(before)}(?P<name>{NAME}){to_regex(heads)}{ending}"

    def read_call(self, scanner: ReplyScanner, call: Part, tool: Tool) -> Reading[None]:
        """Reads from the end of a head through the tail."""
        call.is_whole = yield from self.arguments.read(scanner, tool, self._following(tool))
        yield from scanner.take(to_regex(self.tail))

    def write(self, calls: Sequence[Call], own: Callable[[str], str] = str) -> str:
        """Writes calls for a template that cannot. `own` marks the format's control tokens."""

        def fill(text: str, index: int, name: str) -> str:
            values = {"$name": name, "$id": f"call{index:05}", "$index": str(index)}
            return "".join(values.get(x) or own(x) for x in _SLOT.split(text))

        start, between = self.marker + self.opening[0], self.separator[:1]
        written = []
        for index, (name, arguments) in enumerate(calls):
            before = start if index == 0 else between[0] if between else f"{self.closing}\n{start}"
            written += [fill(before + self.head[0], index, name), self.arguments.write(arguments)]
            written += [fill(self.tail[0], index, name)]
        return "".join(written) + own(self.closing)

    def texts(self) -> list[str]:
        """All of the format's own text, in which its tokens are found."""
        texts = [self.marker + x for x in self.opening]
        texts += [
            *self.head,
            *self.tail,
            *self.separator,
            self.closing,
            self.arguments.syntax.quote,
        ]
        if isinstance(named := self.arguments, NamedArguments):
            texts += [named.lead, named.after_key, named.separator, named.trail, named.empty]
            texts += [x for each in named.spellings for x in (each.opening, each.closing)]
        return texts
