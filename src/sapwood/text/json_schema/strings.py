"""The lexeme for a choice of strings, as they are or with JSON's or Python's escapes."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sapwood.text.json_schema.budget import Budget, SchemaError
from sapwood.text.json_schema.choice import Choice
from sapwood.text.json_schema.regexes import (
    EVERY,
    Assertion,
    CharClass,
    Group,
    Item,
    Ranges,
    Repeat,
    common,
    complement,
    ranges_of,
    union,
)
from sapwood.text.lark import literal, one_of

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_LEXEME_CHARS = 1 << 18
MAX_PLAIN_CHARS = 4096  # A lexeme this short, with no intersection, is within llguidance's limits.
MAX_LENGTH = 1 << 30  # No reply is longer, and llguidance counts in 32 bits.
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_UNESCAPED = complement(union([(0, 0x1F), *ranges_of('"\\')]))
_UNUSUAL = complement(((0x20, 0x7E),))  # What writers of JSON escape as \uXXXX.
_PYTHON_ESCAPED = union([(0, 0x1F), *ranges_of("'\\\x7f")])

Spell = Callable[[Ranges], str]  # Gives a regex for one character out of these.


class Lexeme(NamedTuple):
    """The grammar of a string or a number."""

    expression: str
    is_exact: bool  # If not, it also matches strings that a pattern rules out.


def as_is(ranges: Ranges) -> str:
    def one(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:x}}}"

    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return one(ranges[0][0])
    spans = "".join(one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)
    return "(?s:.)" if ranges == EVERY else f"[{spans}]" if spans else r"[^\s\S]"


@functools.lru_cache(512)
def with_any_escape(ranges: Ranges) -> str:
    return _escaped(ranges, ranges)


@functools.lru_cache(512)
def with_usual_escapes(ranges: Ranges) -> str:
    """Leaves a narrow set's printable ASCII one spelling, so that a pattern's text is forced."""
    is_wide = bool(ranges) and ranges[-1][1] == EVERY[-1][1]
    return _escaped(ranges, ranges if is_wide else common(ranges, _UNUSUAL))


def with_plain_ascii(ranges: Ranges) -> str:
    return _escaped(ranges, common(ranges, _UNUSUAL))


@functools.lru_cache(512)
def with_python_escapes(ranges: Ranges) -> str:
    """For text in single quotes. Each character has one spelling, which for ASCII is `repr`'s."""
    options = [as_is(plain)] if (plain := common(ranges, complement(_PYTHON_ESCAPED))) else []
    for low, high in common(ranges, _PYTHON_ESCAPED):
        escapes = (repr(f'{chr(code)}"')[1:-2] for code in range(low, high + 1))
        options += ["".join(as_is(ranges_of(char)) for char in x) for x in escapes]
    return _either(options)


def _escaped(ranges: Ranges, coded: Ranges) -> str:
    """`coded` are the characters that may be written as \\uXXXX."""
    options = [as_is(plain)] if (plain := common(ranges, _UNESCAPED)) else []
    shorts = [
        short
        for char, short in _SHORT_ESCAPES.items()
        if common(coded if char == "/" else ranges, ranges_of(char))
    ]
    options += [rf"\\{as_is(ranges_of(''.join(shorts)))}"] * bool(shorts)
    codes = [_hex(low, high) for low, high in common(coded, ((0, 0xFFFF),))]
    for low, high in common(coded, ((0x10000, 0x10FFFF),)):
        for (a, b), (c, d) in _split(low - 0x10000, high - 0x10000, 0x400):
            codes.append(rf"{_hex(0xD800 + a, 0xD800 + b)}\\u{_hex(0xDC00 + c, 0xDC00 + d)}")
    options += [rf"\\u(?:{'|'.join(codes)})"] * bool(codes)
    return options[0] if len(options) == 1 and not codes and not shorts else _either(options)


def _either(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})" if options else as_is(())


def _split(low: int, high: int, base: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """A range of numbers, as ranges of quotients, each with its range of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        return [((first, first), (start, end))]
    parts = [((first, first), (start, base - 1))] * (start > 0)
    parts += [((last, last), (0, end))] * (end < base - 1)
    whole = first + (start > 0), last - (end < base - 1)
    return parts + [(whole, (0, base - 1))] * (whole[0] <= whole[1])


def _hex(low: int, high: int, num_digits: int = 4) -> str:
    if num_digits == 1:
        digits = "0123456789abcdef"[low : high + 1]
        return as_is(ranges_of(digits + digits.upper()))
    parts = _split(low, high, 16 ** (num_digits - 1))
    options = [_hex(*first, 1) + _hex(*rest, num_digits - 1) for first, rest in parts]
    return options[0] if len(options) == 1 else _either(options)


def json_spellings(text: str) -> list[str]:
    return list(dict.fromkeys(json.dumps(text, ensure_ascii=x) for x in (False, True)))


def string_lexeme(choice: Choice, spell: Spell, budget: Budget) -> Lexeme:
    """Matches the strings of a choice that lists no values, without their quotes."""
    spell_fully = _all_spellings(spell)
    demands, is_exact = [], True
    for regex, must_match in choice.patterns:
        writer = _PatternWriter(spell if must_match else spell_fully, spell_fully, budget)
        expression = writer.search(regex.tree)
        if must_match or writer.is_exact:
            demands.append(expression if must_match else f"~{expression}")
        is_exact &= writer.is_exact
    if choice.excluded:
        texts = (_fully_spelled(x, spell) for x in choice.excluded)
        demands.append(f"~{one_of(texts)}")
    most = "" if choice.most is None or choice.most > MAX_LENGTH else choice.most
    is_counted = choice.least > 0 or most != ""
    if is_counted or all(x[0] == "~" for x in demands):
        counts = f"{{{min(choice.least, MAX_LENGTH)},{most}}}" if is_counted else "*"
        demands.insert(0, f"/{spell(EVERY)}{counts}/")
    return Lexeme(f"({' & '.join(demands)})", is_exact)


def _all_spellings(spell: Spell) -> Spell:
    """To rule a string out takes every way that its syntax has to write it."""
    return spell if spell in (as_is, with_python_escapes) else with_any_escape


def _fully_spelled(text: str, spell: Spell) -> str:
    if spell is as_is or not text:
        return literal(text)
    if spell is with_plain_ascii and text.isascii() and text.isprintable():
        return literal(json.dumps(text)[1:-1])
    return f"/{''.join(_all_spellings(spell)(ranges_of(x)) for x in text)}/"


class _PatternWriter:
    """Writes anchors and lookaheads with Lark's `&` and `~`, and leaves other assertions out."""

    def __init__(self, spell: Spell, spell_fully: Spell, budget: Budget) -> None:
        self.is_exact = True
        self._spell, self._spell_fully, self._budget = spell, spell_fully, budget
        self._anything = f"/{spell(EVERY)}*/"

    def search(self, tree: Group) -> str:
        at_start, later = self._rest((tree,), True), self._rest((tree,), False)
        if at_start == later:
            return f"({self._anything} {later})" if later else f"/{as_is(())}/"
        options = [at_start, later and f"/{self._spell(EVERY)}+/ {later}"]
        return one_of(filter(None, options)) if any(options) else f"/{as_is(())}/"

    def _rest(self, items: tuple[Item, ...], is_at_start: bool) -> str | None:
        """Matches the rest of a string if `items` match here. None if they never can."""
        count = next((i for i, x in enumerate(items) if _steers(x)), len(items))
        if count:
            plain = items[:count]
            self._budget.spend(count)
            text = "".join(map(self._regex, plain))
            if len(text) > MAX_LEXEME_CHARS:
                raise SchemaError("a pattern is too intricate")
            self._budget.spend(len(text) // 256)
            rest = self._rest(items[count:], False)
            options = [rest and f"/(?:{text})/ {rest}"]
            if is_at_start and all(map(_may_be_empty, plain)):
                options += {self._rest(items[count:], True)} - {rest}
            return one_of(filter(None, options)) if any(options) else None
        if not items:
            return self._anything
        self._budget.spend(4)
        first, others = items[0], items[1:]
        if isinstance(first, Repeat):
            first = Group(((first.item,), *[()] * (first.least == 0)))
        if isinstance(first, Group):
            options = [self._rest(x + others, is_at_start) for x in first.options]
            self._budget.spend(sum(len(x or "") for x in options) // 256)
            return one_of(filter(None, options)) if any(options) else None
        assert isinstance(first, Assertion)
        if first.kind == "^":
            return self._rest(others, True) if is_at_start else None
        if (rest := self._rest(others, is_at_start)) is None:
            return None
        if first.kind == "$":
            return '""' if rest in (self._anything, '""') else f'({rest} & "")'
        inner = _PatternWriter(self._spell_fully, self._spell_fully, self._budget)
        ahead = inner._rest((first.group,), is_at_start)
        self.is_exact &= inner.is_exact
        if first.kind == "(?=":
            return ahead and f"({rest} & {ahead})"
        return f"({rest} & ~{ahead})" if ahead and inner.is_exact else rest

    def _regex(self, item: Item) -> str:
        match item:
            case CharClass(ranges):
                return self._spell(ranges)
            case Group(options):
                return _either(["".join(map(self._regex, x)) for x in options])
            case Repeat(inner, least, most):
                return f"(?:{self._regex(inner)}){{{least},{'' if most is None else most}}}"
        self.is_exact = False
        return f"{self._spell(EVERY)}*" if item[0] == r"\1" else ""


def _steers(item: Item) -> bool:
    """Whether an item has an anchor or a lookahead that is not repeated."""
    match item:
        case Assertion(kind):
            return kind in ("^", "$", "(?=", "(?!")
        case Group(options):
            return any(_steers(x) for option in options for x in option)
        case Repeat(inner, _, 1):
            return _steers(inner)
    return False


def _may_be_empty(item: Item) -> bool:
    match item:
        case Group(options):
            return any(all(map(_may_be_empty, x)) for x in options)
        case Repeat(inner, least, _):
            return least == 0 or _may_be_empty(inner)
    return isinstance(item, Assertion)


@functools.cache
def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def has_strings(choice: Choice, budget: Budget) -> bool | None:
    """Whether any string fits a choice. None if llguidance cannot tell within its limits."""
    from llguidance import LLMatcher

    lexeme = string_lexeme(choice, as_is, budget).expression
    if len(lexeme) <= MAX_PLAIN_CHARS and "&" not in lexeme and as_is(()) not in lexeme:
        return True  # Only an intersection or an empty class can leave it nothing to match.
    budget.spend(32 + len(lexeme) // 256)
    budget.check_time()
    matcher = LLMatcher(_byte_vocabulary(), f'start: TEXT\nTEXT: "a" {lexeme} "a"', log_level=0)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return True
    return False if matcher.get_error().startswith("NoExtension") else None
