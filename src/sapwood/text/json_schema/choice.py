"""A schema as this package holds it: what it demands of each type of value, and its branches."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from sapwood.text.json_schema.budget import Budget
from sapwood.text.json_schema.regexes import Regex

Bound = tuple[Fraction, bool]  # A number, and whether it is itself ruled out.


class Term(NamedTuple):
    """The demand that a value fit a schema, or that it not fit."""

    schema: "Subschema"
    must_fit: bool = True

    def negated(self) -> "Term":
        return Term(self.schema, not self.must_fit)


Terms = tuple[Term, ...]  # All of them hold. With none, any value does.


class OtherKeys(NamedTuple):
    """One schema's demands on the values of keys that it does not name."""

    patterns: tuple[tuple[Regex, Terms], ...]
    additional: Terms  # For a key that matches no pattern.


class Contains(NamedTuple):
    """The demand that between `least` and `most` of an array's items fit `terms`."""

    terms: Terms
    least: int = 1
    most: int | None = None


@dataclass(frozen=True)
class Choice:
    """Values of one type that meet all of these demands."""

    kind: str
    values: tuple[Any, ...] | None = None  # If it lists scalars, it has no other demand.
    least: int = 0  # Characters, items or properties.
    most: int | None = None
    # Strings.
    patterns: tuple[tuple[Regex, bool], ...] = ()  # Each with whether it must match, or must not.
    excluded: tuple[str, ...] = ()
    # Numbers. An integer is a number with a whole step.
    lower: Bound | None = None
    upper: Bound | None = None
    step: Fraction | None = None
    off_steps: tuple[Fraction, ...] = ()  # It is a multiple of none of these.
    # Arrays.
    prefix: tuple[Terms, ...] = ()
    items: Terms = ()  # After the prefix.
    is_unique: bool = False
    contains: tuple[Contains, ...] = ()
    # Objects.
    properties: dict[str, Terms] = field(default_factory=dict)
    other_keys: tuple[OtherKeys, ...] = ()
    required: tuple[str, ...] = ()  # Each is in `properties`.
    names: Terms = ()
    has_key_outside: tuple[frozenset[str], ...] = ()  # Some key is outside each of these.
    lists_properties: bool = False  # The schema's author listed them.
    # Keywords that the demands above leave out, so that a finished value must still be checked.
    unchecked: tuple[str, ...] = ()

    @property
    def is_integer(self) -> bool:
        if self.values is not None:
            return self.kind == "number" and all(x == int(x) for x in self.values)
        return self.step is not None and self.step.denominator == 1

    def item(self, index: int) -> Terms:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def value_of(self, name: str, budget: Budget) -> Terms:
        if (found := self.properties.get(name)) is not None:
            return found
        terms: Terms = ()
        for patterns, additional in self.other_keys:
            matched = [own for regex, own in patterns if regex.matches(name, budget)]
            terms = both(terms, *(matched or [additional]))
        return terms

    def allows(self, scalar: Any, budget: Budget) -> bool:
        """For a value of this choice's type."""
        if self.values is not None:
            return scalar in self.values
        if self.kind == "string":
            return (
                self.has_room_for(len(scalar))
                and scalar not in self.excluded
                and all(x.matches(scalar, budget) == must for x, must in self.patterns)
            )
        if isinstance(scalar, float) and not math.isfinite(scalar):
            return False
        number = exact(scalar)
        return (
            (self.lower is None or (number, False) >= self.lower)
            and (self.upper is None or (-number, False) >= (-self.upper[0], self.upper[1]))
            and (self.step is None or number % self.step == 0)
            and all(number % x for x in self.off_steps)
        )

    def has_room_for(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def multiples(self) -> tuple[int, int] | None:
        """The least and the greatest number of steps, if the numbers are that few."""
        if not (self.step and self.lower and self.upper):
            return None
        low, high = self.lower[0] / self.step, self.upper[0] / self.step
        first = math.floor(low) + 1 if self.lower[1] else math.ceil(low)
        return first, math.ceil(high) - 1 if self.upper[1] else math.floor(high)

    def with_unchecked(self, keyword: str) -> "Choice":
        return replace(self, unchecked=both(self.unchecked, (keyword,)))


ANY_VALUE = {
    "string": Choice("string"),
    "null": Choice("null", (None,)),
    "boolean": Choice("boolean", (True, False)),
    "number": Choice("number"),
    "array": Choice("array"),
    "object": Choice("object"),
}


class Branching(NamedTuple):
    """At least one of the branches holds. Each keyword that combines schemas can be put so."""

    keyword: str
    branches: tuple[Terms, ...]


@dataclass(eq=False, repr=False)
class Subschema:
    """A schema, with its references resolved. It may be among its own descendants."""

    own: dict[str, Choice] = field(default_factory=lambda: ANY_VALUE)  # For each type it allows.
    all_of: Terms = ()
    branchings: tuple[Branching, ...] = ()
    unevaluated: dict[str, Terms] = field(default_factory=dict)  # For "array" and "object".
    evaluates_all: frozenset[str] = frozenset()  # The types of which it leaves nothing unevaluated.
    is_partial: bool = False  # Some of its keywords could not be read, and were left out.


NOTHING: Terms = (Term(Subschema({})),)
STRINGS: Terms = (Term(Subschema({"string": ANY_VALUE["string"]})),)
OBJECTS: Terms = (Term(Subschema({"object": ANY_VALUE["object"]})),)


def both(*groups: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(x for group in groups for x in group))


def exact(number: float) -> Fraction:
    """A number as it was written in decimal, so that 0.3 is a multiple of 0.1."""
    return Fraction(number if isinstance(number, int) else repr(number))


def kind_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def merged(a: Choice, b: Choice, budget: Budget) -> Choice:
    """The values that fit two choices of one type."""
    if a is (blank := ANY_VALUE[a.kind]) or b is blank:
        return b if a is blank else a
    if a.values is not None or b.values is not None:
        listed, other = (b, a) if a.values is None else (a, b)
        budget.spend(1 + len(listed.values or ()) * (1 + len(other.values or ()) // 64) // 4)
        values = tuple(x for x in listed.values or () if other.allows(x, budget))
        return Choice(a.kind, values, unchecked=both(a.unchecked, b.unchecked))
    names = a.properties | b.properties
    budget.spend(4 + (len(names) + len(a.prefix) + len(b.prefix)) // 2)
    step = a.step or b.step
    if a.step and b.step:
        numerator = math.lcm(a.step.numerator, b.step.numerator)
        step = Fraction(numerator, math.gcd(a.step.denominator, b.step.denominator))
    return Choice(
        a.kind,
        least=max(a.least, b.least),
        most=min((x for x in (a.most, b.most) if x is not None), default=None),
        patterns=both(a.patterns, b.patterns),
        excluded=both(a.excluded, b.excluded),
        lower=max(filter(None, (a.lower, b.lower)), default=None),
        upper=min(filter(None, (a.upper, b.upper)), key=lambda x: (x[0], not x[1]), default=None),
        step=step,
        off_steps=both(a.off_steps, b.off_steps),
        prefix=tuple(both(a.item(i), b.item(i)) for i in range(max(len(a.prefix), len(b.prefix)))),
        items=both(a.items, b.items),
        is_unique=a.is_unique or b.is_unique,
        contains=both(a.contains, b.contains),
        properties={x: both(a.value_of(x, budget), b.value_of(x, budget)) for x in names},
        other_keys=both(a.other_keys, b.other_keys),
        required=both(a.required, b.required),
        names=both(a.names, b.names),
        has_key_outside=both(a.has_key_outside, b.has_key_outside),
        lists_properties=a.lists_properties or b.lists_properties,
        unchecked=both(a.unchecked, b.unchecked),
    )
