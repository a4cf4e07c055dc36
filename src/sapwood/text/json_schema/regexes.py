"""Parses a schema's patterns: ECMAScript's syntax, and what Python's and Rust's add to it."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import regex

from sapwood.text.json_schema.budget import Budget, SchemaError

MAX_UNROLLED = 20_000  # Characters, once each repeat is written out for its least count.
MAX_SEARCH_S = 0.05

Ranges = tuple[tuple[int, int], ...]  # Of code points, inclusive, in order.
EVERY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class CharClass(NamedTuple):
    """One character of a set."""

    ranges: Ranges


class Group(NamedTuple):
    """Any one of some sequences."""

    options: "tuple[tuple[Item, ...], ...]"


class Repeat(NamedTuple):
    """An item, from `least` to `most` times."""

    item: "Item"
    least: int
    most: int | None


class Assertion(NamedTuple):
    """An anchor, a look-around, a word boundary or a backreference."""

    kind: str  # As it is written: ^, $, (?=, (?!, (?<=, (?<!, \b, \B, or \1 for any reference.
    group: Group = Group(())


Item: TypeAlias = CharClass | Group | Repeat | Assertion


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return tuple(merged)


def common(a: Ranges, b: Ranges) -> Ranges:
    pairs = ((max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b)
    return tuple((low, high) for low, high in pairs if low <= high)


def complement(ranges: Ranges) -> Ranges:
    edges = [-1, *(x for pair in ranges for x in pair), 0x110000]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return common(tuple((low + 1, high - 1) for low, high in gaps), EVERY)


def ranges_of(text: str) -> Ranges:
    return union((ord(x), ord(x)) for x in text)


_SPACES = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": union([*ranges_of(_SPACES), (0x2000, 0x200A)]),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b", "a": "\a"}
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$"}


@functools.lru_cache(64)
def _named_class(source: str) -> Ranges:
    """The characters of a Unicode property or a POSIX class."""
    try:
        runs = regex.compile(f"[{source}]+", regex.ASCII if source[0] == "[" else 0)
    except regex.error:
        raise SchemaError(f"it has the unknown class {source}") from None
    return tuple((x.start(), x.end() - 1) for x in runs.finditer(_all_characters()))


def _all_characters() -> str:
    import numpy as np

    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Regex:
    """A pattern that may match anywhere in a text. `\\d` and `\\w` are ASCII, as in ECMAScript."""

    def __init__(self, source: str, budget: Budget) -> None:
        self.source = source
        try:
            parser = _Parser(source, budget)
            self.tree, self._python = parser.whole(), "".join(parser.python)
            if _unrolled(self.tree) > MAX_UNROLLED:
                raise SchemaError(f"it repeats over {MAX_UNROLLED:,} characters")
        except (SchemaError, RecursionError) as error:
            raise SchemaError(f"the pattern {source!r:.100} is invalid: {error}") from None
        self._compiled: regex.Pattern[str] | None = None

    def matches(self, text: str, budget: Budget) -> bool:
        budget.spend()
        budget.check_time()
        try:
            if self._compiled is None:
                self._compiled = regex.compile(self._python, regex.ASCII, cache_pattern=False)
            return self._compiled.search(text, timeout=MAX_SEARCH_S) is not None
        except regex.error as error:
            raise SchemaError(f"the pattern {self.source!r:.100} is invalid: {error}") from None
        except (TimeoutError, MemoryError):
            raise SchemaError(f"the pattern {self.source!r:.100} takes too long") from None


def _unrolled(item: Item) -> int:
    match item:
        case Group(options) | Assertion(_, Group(options)):
            return 1 + sum(_unrolled(x) for option in options for x in option)
        case Repeat(inner, least, _):
            return _unrolled(inner) * (least + 1)
        case CharClass(ranges):
            return 1 + len(ranges) // 16
    raise AssertionError(item)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """For the parser's own patterns. `re`'s cache takes longer than their matches."""
    return re.compile(pattern, re.DOTALL)


class _Parser:
    """Builds the tree, and writes the same pattern for the `regex` library in `python`."""

    def __init__(self, source: str, budget: Budget) -> None:
        self.python: list[str] = []
        self._source, self._at, self._flags, self._budget = source, 0, "", budget

    def whole(self) -> Group:
        tree = self._options()
        if self._at < len(self._source):
            raise SchemaError("unopened group")
        return tree

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := _compiled(pattern).match(self._source, self._at):
            self._at = found.end()
        return found

    def _options(self) -> Group:
        options: list[list[Item]] = [[]]
        while self._source[self._at : self._at + 1] not in ("", ")"):
            if self._take(r"\|"):
                options.append([])
                self.python.append("|")
            elif flags := self._take(r"\(\?([isu]+)\)"):
                self._flags += flags[1]
            else:
                options[-1].append(self._repeated(self._atom()))
        return Group(tuple(map(tuple, options)))

    def _repeated(self, item: Item) -> Item:
        if not (found := self._take(r"(?:([*+?])|\{(\d{1,9})(,?)(\d{0,9})\})\??")):
            return item
        self.python.append(found[0])
        if found[1]:
            return Repeat(item, int(found[1] == "+"), 1 if found[1] == "?" else None)
        least = int(found[2])
        most = int(found[4]) if found[4] else None if found[3] else least
        if most is not None and most < least:
            raise SchemaError(f"its count {found[0]} is out of order")
        return Repeat(item, least, most)

    def _atom(self) -> Item:
        if opening := self._take(r"\((?:\?(?:<?[=!]|P?<\w+>|([isu]*):))?"):
            return self._group(opening[0], opening[1] or "")
        if found := self._take(r"[$^]|\\[AZzbB]"):
            kind = _ANCHORS.get(found[0], found[0])
            self.python.append(r"\Z" if kind == "$" else kind)
            return Assertion(kind)
        if found := self._take(r"\\([1-9])|\\k<(\w+)>"):
            self.python.append(rf"\g<{found[1] or found[2]}>")
            return Assertion(r"\1")
        if self._take(r"[*+?]"):
            raise SchemaError("nothing to repeat")
        if found := self._take(r"\[\^?"):
            ranges = self._class(is_negated=len(found[0]) > 1)
        elif self._take(r"\."):
            ranges = EVERY if "s" in self._flags else complement(ranges_of("\n"))
        else:
            ranges = self._cased(self._character())
        ranges = common(ranges, EVERY)
        self._budget.spend(1 + len(ranges) // 4)
        spans = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
        self.python.append(f"[{spans}]" if spans else "(?:(?!))")
        return CharClass(ranges)

    def _group(self, opening: str, flags: str) -> Item:
        self.python.append("(?:" if flags else opening)
        outer, self._flags = self._flags, self._flags + flags
        group, self._flags = self._options(), outer
        if not self._take(r"\)"):
            raise SchemaError("unclosed group")
        self.python.append(")")
        return Assertion(opening, group) if opening[-1] in "=!" else group

    def _class(self, *, is_negated: bool) -> Ranges:
        ranges: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            posix = self._take(r"\[:[a-z]+:\]")
            first = _named_class(posix[0]) if posix else self._character()
            if _is_single(first) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                low, high = first[0][0], self._character()[0][0]
                if high < low:
                    raise SchemaError("a range of characters is out of order")
                first = ((low, high),)
            ranges += first
        cased = self._cased(union(ranges))
        return complement(cased) if is_negated else cased

    def _character(self) -> Ranges:
        if found := self._take(r"[^\\]"):
            return ranges_of(found[0])
        if found := self._take(r"\\([dwsDWS])"):
            ranges = _CLASSES[found[1].lower()]
            return complement(ranges) if found[1].isupper() else ranges
        if found := self._take(r"\\[pP](?:\{[\w=^ -]+\}|[A-Z])"):
            self._budget.spend(500)
            return _named_class(found[0])
        if found := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ranges_of(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        digits = r"\\(?:[xu]\{(H{1,6})\}|x(H{2})|u(H{4})|U(00H{6}))".replace("H", "[0-9a-fA-F]")
        if found := self._take(digits):
            return (((code := int(found[found.lastindex or 0], 16)), code),)
        if found := self._take(r"\\c([A-Za-z])"):
            return ranges_of(chr(ord(found[1]) % 32))
        if found := self._take(r"\\(.)"):
            return ranges_of(_CONTROLS.get(found[1], found[1]))
        raise SchemaError("unclosed class or escape")

    def _cased(self, ranges: Ranges) -> Ranges:
        """Adds the other case of Latin, Greek and Cyrillic letters, under the flag `i`."""
        if "i" not in self._flags:
            return ranges
        spans = common(ranges, ((0, 0x52F),))
        others = [chr(x).swapcase() for low, high in spans for x in range(low, high + 1)]
        self._budget.spend(len(others) // 32)
        return union([*ranges, *ranges_of("".join(x for x in others if len(x) == 1))])


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]
